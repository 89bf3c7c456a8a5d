//! Checks that no type has its methods spread over many files, where any of them could touch any of its fields.

use std::collections::{BTreeMap, BTreeSet};

use crate::modules::{Definition, Modules};

/// The most files that may have `impl` blocks for one type.
const MAX_FILES: usize = 3;

/// Describes each type that has `impl` blocks in too many files.
fn scattered_types(modules: &Modules) -> Vec<String> {
    let mut files = BTreeMap::<_, BTreeSet<_>>::new();
    for (id, module) in modules.iter() {
        for definition in module.impls.iter().filter_map(|path| modules.resolve(id, path)) {
            if let Definition { module: home, name: Some(name) } = definition {
                files.entry((&modules.get(home).file, name)).or_default().insert(module.file.display().to_string());
            }
        }
    }
    files.retain(|_, files| files.len() > MAX_FILES);
    let lines = files.into_iter().map(|((home, name), files)| {
        format!("{name} of {} has impl blocks in {}", home.display(), Vec::from_iter(files).join(", "))
    });
    lines.collect()
}

#[test]
fn no_type_has_impl_blocks_in_more_than_three_files() {
    let scattered = scattered_types(&Modules::of_workspace());
    assert!(scattered.is_empty(), "split these types by job:\n{}", scattered.join("\n"));
}

#[test]
fn a_fourth_file_is_reported_unless_its_type_only_has_the_same_name() {
    let check = |fourth| {
        let files = [
            ("src/lib.rs", "mod a; mod b; mod c; mod d; pub use a::Rig;"),
            ("src/a.rs", "pub struct Rig; impl Rig {} impl Drop for Rig {}"),
            ("src/b.rs", "use super::*; impl Rig {}"),
            ("src/c.rs", "impl Clone for crate::a::Rig {}"),
            ("src/d.rs", fourth),
        ];
        scattered_types(&Modules::of_files(&files))
    };
    let report = "Rig of src/a.rs has impl blocks in src/a.rs, src/b.rs, src/c.rs, src/d.rs";
    assert_eq!(check("use crate::Rig as Renamed; impl Renamed {}"), [report]);
    assert_eq!(check("use super::*; struct Rig; impl Rig {}"), [""; 0]);
}
