//! Parses crates into a tree of modules, and resolves a path to the module that defines it.
//!
//! It does not expand macros. It reads the paths in a macro's arguments, and takes a name that a module neither
//! defines nor imports to be defined by a macro in that module.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, Expr, ImplItem, Item, Lit, Meta, Type, TypeParamBound, UseTree, Visibility};

/// The root file of the library, which the other crates import as `corecast`.
const LIBRARY: &str = "src/lib.rs";
/// The most imports that one name is followed through. The limit ends a search among globs that import each other.
const MAX_HOPS: usize = 8;

/// The segments of a path, such as `["super", "Name"]`.
type Segments = Vec<String>;

/// The modules of one or more crates. A module is identified by its index.
#[derive(Default)]
pub struct Modules(Vec<Module>);

#[derive(Default)]
pub struct Module {
    /// The file that holds the module, relative to the repository.
    pub file: PathBuf,
    /// The names of the modules from the crate's root down to that file. Inline modules are left out.
    pub file_path: Segments,
    /// The paths in its code and in its private `use` items, apart from those under `#[cfg(test)]`.
    pub imports: Vec<Segments>,
    /// The path of the type of each of its `impl` blocks.
    pub impls: Vec<Segments>,
    parent: Option<usize>,
    children: BTreeMap<String, usize>,
    defined: BTreeSet<String>,
    aliases: BTreeMap<String, Segments>,
    globs: Vec<Segments>,
}

/// What a path names: a module, or with `name` an item that the module defines.
pub struct Definition {
    pub module: usize,
    pub name: Option<String>,
}

impl Modules {
    /// Parses the library, the binaries, the tests and the benchmarks of the workspace.
    pub fn of_workspace() -> Self {
        let repository = Path::new(env!("CARGO_MANIFEST_DIR"));
        let mut roots = Vec::from([LIBRARY, "src/main.rs", "loadtest/src/main.rs"].map(PathBuf::from));
        for folder in ["tests", "benches", "loadtest/tests"] {
            for entry in fs::read_dir(repository.join(folder)).unwrap() {
                let path = Path::new(folder).join(entry.unwrap().file_name());
                roots.push(if path.extension().is_some_and(|it| it == "rs") { path } else { path.join("main.rs") });
            }
        }
        Self::parse(&roots, &|file| fs::read_to_string(repository.join(file)).ok())
    }

    /// Parses a made-up library, given as the path and the text of each file.
    pub fn of_files(files: &[(&str, &str)]) -> Self {
        Self::parse(&[LIBRARY.into()], &|file| files.iter().find(|it| Path::new(it.0) == file).map(|it| it.1.into()))
    }

    fn parse(roots: &[PathBuf], read: &dyn Fn(&Path) -> Option<String>) -> Self {
        let mut modules = Self::default();
        for (root, text) in roots.iter().filter_map(|root| Some((root, read(root)?))) {
            let (id, folder) = (modules.0.len(), root.parent().unwrap().into());
            modules.0.push(Module { file: root.clone(), ..Module::default() });
            Collector { modules: &mut modules.0, read, id, folder, is_test: false }.parse(&text);
        }
        modules
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &Module)> {
        self.0.iter().enumerate()
    }

    pub fn get(&self, id: usize) -> &Module {
        &self.0[id]
    }

    /// Resolves a path that is written in module `from`. Returns `None` for a name from outside the workspace.
    pub fn resolve(&self, from: usize, path: &[String]) -> Option<Definition> {
        self.resolve_within(from, path, MAX_HOPS)
    }

    fn resolve_within(&self, from: usize, path: &[String], hops: usize) -> Option<Definition> {
        let mut module = from;
        for (index, name) in path.iter().enumerate() {
            module = match name.as_str() {
                "crate" => std::iter::successors(Some(from), |&id| self.0[id].parent).last()?,
                "corecast" if index == 0 => 0,
                "super" => self.0[module].parent?,
                "self" => module,
                _ => match self.look_up(module, name, index + 1 == path.len(), hops) {
                    Some(Definition { module, name: None }) => module,
                    None if index > 0 && !self.0[module].aliases.contains_key(name) => {
                        return Some(Definition { module, name: Some(name.clone()) });
                    }
                    item => return item,
                },
            };
        }
        Some(Definition { module, name: None })
    }

    /// Finds a name in one module. A function and a module may share a name, and only the last segment is a function.
    fn look_up(&self, id: usize, name: &str, is_last: bool, hops: usize) -> Option<Definition> {
        let (module, hops) = (&self.0[id], hops.checked_sub(1)?);
        let child = module.children.get(name).map(|&module| Definition { module, name: None });
        if module.defined.contains(name) && (is_last || child.is_none()) {
            return Some(Definition { module: id, name: Some(name.into()) });
        }
        child.or_else(|| match module.aliases.get(name) {
            Some(path) => self.resolve_within(id, path, hops),
            None => module.globs.iter().filter(|glob| glob[0] != name).find_map(|glob| {
                let source = self.resolve_within(id, glob, hops).filter(|it| it.name.is_none())?;
                self.look_up(source.module, name, is_last, hops)
            }),
        })
    }
}

/// Walks the syntax of one module, and fills in its [`Module`] and those of its children.
struct Collector<'a> {
    modules: &'a mut Vec<Module>,
    read: &'a dyn Fn(&Path) -> Option<String>,
    id: usize,
    /// The folder that holds the files of the module's children.
    folder: PathBuf,
    is_test: bool,
}

impl Collector<'_> {
    fn parse(&mut self, text: &str) {
        let file = &self.modules[self.id].file;
        let syntax = syn::parse_file(text).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
        self.visit_file(&syntax);
    }

    fn import(&mut self, path: Segments) {
        if !self.is_test && !path.is_empty() {
            self.modules[self.id].imports.push(path);
        }
    }

    /// Runs `visit` on something that has these attributes, as test code if they say that it is.
    fn with_attributes(&mut self, attributes: &[Attribute], visit: impl FnOnce(&mut Self)) {
        let is_for_tests = |attribute: &Attribute| matches!(&attribute.meta, Meta::List(list) if list.path.is_ident("cfg") && list.tokens.to_string() == "test");
        let outer = self.is_test;
        self.is_test |= attributes.iter().any(is_for_tests);
        visit(self);
        self.is_test = outer;
    }

    fn add_use(&mut self, mut path: Segments, tree: &UseTree, is_reexport: bool) {
        let (name, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_use(path, &step.tree, is_reexport);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|it| self.add_use(path.clone(), it, is_reexport));
            }
            UseTree::Glob(_) => return self.modules[self.id].globs.push(path),
            UseTree::Name(it) => (&it.ident, None),
            UseTree::Rename(it) => (&it.ident, Some(it.rename.to_string())),
        };
        path.extend((name != "self").then(|| name.to_string()));
        self.modules[self.id].aliases.insert(alias.unwrap_or_else(|| path[path.len() - 1].clone()), path.clone());
        if !is_reexport {
            self.import(path);
        }
    }

    fn add_child(&mut self, item: &syn::ItemMod) {
        let (name, id, parent) = (item.ident.to_string(), self.modules.len(), &self.modules[self.id]);
        let (mut file, mut file_path, folder) =
            (parent.file.clone(), parent.file_path.clone(), self.folder.join(&name));
        let mut text = None;
        if item.content.is_none() {
            let explicit = item.attrs.iter().find_map(path_attribute).map(|path| file.with_file_name(path));
            let mut files = explicit.into_iter().chain([folder.with_extension("rs"), folder.join("mod.rs")]);
            let found = files.find_map(|file| Some((Some((self.read)(&file)?), file)));
            (text, file) = found.unwrap_or_else(|| panic!("the module {} has no file", folder.display()));
            file_path.push(name.clone());
        }
        self.modules[self.id].children.insert(name, id);
        self.modules.push(Module { file, file_path, parent: Some(self.id), ..Module::default() });
        let mut child = Collector { modules: self.modules, read: self.read, id, folder, is_test: self.is_test };
        text.iter().for_each(|text| child.parse(text));
        item.content.iter().flat_map(|(_, items)| items).for_each(|item| child.visit_item(item));
    }
}

impl<'ast> Visit<'ast> for Collector<'_> {
    fn visit_item(&mut self, item: &'ast Item) {
        let (attributes, name) = match item {
            Item::Const(it) => (&it.attrs, Some(&it.ident)),
            Item::Enum(it) => (&it.attrs, Some(&it.ident)),
            Item::Fn(it) => (&it.attrs, Some(&it.sig.ident)),
            Item::Static(it) => (&it.attrs, Some(&it.ident)),
            Item::Struct(it) => (&it.attrs, Some(&it.ident)),
            Item::Trait(it) => (&it.attrs, Some(&it.ident)),
            Item::Type(it) => (&it.attrs, Some(&it.ident)),
            Item::Union(it) => (&it.attrs, Some(&it.ident)),
            Item::Macro(it) => (&it.attrs, it.ident.as_ref()),
            Item::Impl(it) => (&it.attrs, None),
            Item::Mod(it) => (&it.attrs, None),
            Item::Use(it) => (&it.attrs, None),
            _ => return,
        };
        self.modules[self.id].defined.extend(name.map(ToString::to_string));
        if let Item::Impl(block) = item {
            self.modules[self.id].impls.extend(path_of_type(&block.self_ty).map(segments));
        }
        self.with_attributes(attributes, |this| match item {
            Item::Mod(item) => this.add_child(item),
            Item::Use(item) => this.add_use(Vec::new(), &item.tree, !matches!(item.vis, Visibility::Inherited)),
            _ => visit::visit_item(this, item),
        });
    }

    fn visit_impl_item(&mut self, item: &'ast ImplItem) {
        let attributes = if let ImplItem::Fn(method) = item { &method.attrs[..] } else { &[] };
        self.with_attributes(attributes, |this| visit::visit_impl_item(this, item));
    }

    /// The path in `pub(super)` is not an import.
    fn visit_visibility(&mut self, _: &'ast Visibility) {}

    fn visit_path(&mut self, path: &'ast syn::Path) {
        self.import(segments(path));
        visit::visit_path(self, path);
    }

    /// Reads each run of names with `::` between them in the arguments of a macro or an attribute as a path.
    fn visit_token_stream(&mut self, tokens: &'ast TokenStream) {
        let (mut path, mut colons) = (Vec::new(), 0);
        for token in tokens.clone() {
            if matches!(&token, TokenTree::Punct(mark) if mark.as_char() == ':') {
                colons += 1;
                continue;
            }
            if std::mem::take(&mut colons) != 2 {
                self.import(std::mem::take(&mut path));
            }
            match token {
                TokenTree::Ident(name) => path.push(name.to_string()),
                TokenTree::Group(group) => self.visit_token_stream(&group.stream()),
                _ => {}
            }
        }
        self.import(path);
    }
}

fn segments(path: &syn::Path) -> Segments {
    path.segments.iter().map(|segment| segment.ident.to_string()).collect()
}

fn path_of_type(ty: &Type) -> Option<&syn::Path> {
    match ty {
        Type::Path(it) => Some(&it.path),
        Type::Reference(it) => path_of_type(&it.elem),
        Type::TraitObject(it) => it.bounds.iter().find_map(|bound| match bound {
            TypeParamBound::Trait(it) => Some(&it.path),
            _ => None,
        }),
        _ => None,
    }
}

/// The file that a `#[path = "..."]` attribute names.
fn path_attribute(attribute: &Attribute) -> Option<String> {
    match &attribute.meta.require_name_value().ok().filter(|it| it.path.is_ident("path"))?.value {
        Expr::Lit(syn::ExprLit { lit: Lit::Str(text), .. }) => Some(text.value()),
        _ => None,
    }
}
