//! Checks that the files and subfolders of each folder of the core can be read in an order, each after all it imports.

use std::collections::{BTreeMap, BTreeSet};

use crate::layers::CORE;
use crate::modules::Modules;

/// For each file or subfolder of one folder, the others that it imports, each with one import as an example.
type Graph<'a> = BTreeMap<&'a str, BTreeMap<&'a str, String>>;

/// Describes one circle of imports for each folder beneath `core` that has any.
fn circles(modules: &Modules, core: &[&str]) -> Vec<String> {
    let mut folders = BTreeMap::<&[String], Graph<'_>>::new();
    for (id, module) in modules.iter().filter(|(_, module)| module.file.starts_with("src")) {
        for (path, definition) in module.imports.iter().filter_map(|path| Some((path, modules.resolve(id, path)?))) {
            // A single name that resolves to a module is a variable, or the `self` of a method.
            if path.len() == 1 && definition.name.is_none() {
                continue;
            }
            let (from, to) = (&module.file_path, &modules.get(definition.module).file_path);
            let folder = &from[..from.iter().zip(to).take_while(|(from, to)| from == to).count()];
            if from != to && folder.first().is_some_and(|top| core.contains(&top.as_str())) {
                let [from, to] = [from, to].map(|path| path.get(folder.len()).map_or("mod.rs", String::as_str));
                let example = || format!("{} uses {}", module.file.display(), path.join("::"));
                folders.entry(folder).or_default().entry(from).or_default().entry(to).or_insert_with(example);
            }
        }
    }
    let describe = |(folder, graph): (&&[String], &Graph<'_>)| {
        let mut cleared = BTreeSet::new();
        let circle = graph.keys().find_map(|start| find_circle(graph, &mut vec![start], &mut cleared))?;
        let examples = Vec::from_iter(circle.windows(2).map(|pair| graph[pair[0]][pair[1]].as_str()));
        Some(format!("src/{}: {} ({})", folder.join("/"), circle.join(" -> "), examples.join("; ")))
    };
    folders.iter().filter_map(describe).collect()
}

/// Searches depth first from the end of `trail`. `cleared` holds the nodes that are known to lead to no circle.
fn find_circle<'a>(
    graph: &Graph<'a>,
    trail: &mut Vec<&'a str>,
    cleared: &mut BTreeSet<&'a str>,
) -> Option<Vec<&'a str>> {
    let (&node, before) = trail.split_last()?;
    if let Some(start) = before.iter().position(|&earlier| earlier == node) {
        return Some(trail[start..].into());
    }
    for &next in graph.get(node).filter(|_| !cleared.contains(node)).into_iter().flat_map(BTreeMap::keys) {
        trail.push(next);
        if let Some(circle) = find_circle(graph, trail, cleared) {
            return Some(circle);
        }
        trail.pop();
    }
    cleared.insert(node);
    None
}

#[test]
fn no_folder_of_the_core_has_a_circle_of_imports() {
    let (modules, core) = (Modules::of_workspace(), Vec::from_iter(CORE.split_whitespace()));
    let is_module = |name: &&str| modules.iter().any(|(_, module)| module.file_path == [*name]);
    assert!(core.iter().all(is_module), "CORE names a module that does not exist");
    let circles = circles(&modules, &core);
    assert!(circles.is_empty(), "move what these files share into a file of its own:\n{}", circles.join("\n"));
}

/// Checks a made-up folder in which `mod.rs` uses `a`, `a` uses the subfolder `b`, and `b/c.rs` has the given text.
fn circles_with(c: &str) -> Vec<String> {
    let files = [
        ("src/lib.rs", "mod top;"),
        ("src/top/mod.rs", "mod a; mod b; pub use a::A; pub use b::C; pub struct Top(A);"),
        ("src/top/a.rs", "use super::C; pub struct A(C);"),
        ("src/top/b/mod.rs", "mod c; mod d; pub use c::C;"),
        ("src/top/b/c.rs", &format!("pub struct C; {c}")),
        ("src/top/b/d.rs", "pub struct D(super::C);"),
    ];
    circles(&Modules::of_files(&files), &["top"])
}

#[test]
fn a_circle_is_found_through_reexports_subfolders_code_and_macros() {
    let report = "src/top: a -> b -> a (src/top/a.rs uses super::C; src/top/b/c.rs uses crate::top::A)";
    assert_eq!(circles_with("use crate::top::A;"), [report]);
    for (code, circle) in [
        ("fn f() { super::super::a::A::new(); }", "src/top: a -> b -> a ("),
        ("fn f() { assert!(crate::top::A::is_ready()); }", "src/top: a -> b -> a ("),
        ("use crate::top::*; fn f(_: Top) {}", "src/top: a -> b -> mod.rs -> a ("),
        ("use super::d::D;", "src/top/b: c -> d -> c ("),
    ] {
        assert!(matches!(&circles_with(code)[..], [only] if only.starts_with(circle)), "{code}");
    }
}

#[test]
fn reexports_and_test_code_make_no_circle() {
    for code in ["", "pub use crate::top::A;", "#[cfg(test)] mod tests { use crate::top::A; }"] {
        assert_eq!(circles_with(code), [""; 0], "{code}");
    }
}
