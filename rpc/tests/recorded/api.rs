//! Lists the public API of the three layers from their source, and compares it with `api.txt`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use quote::{ToTokens, quote};
use syn::{Attribute, Fields, ImplItem, Item, TraitItem, UseTree, Visibility};

fn is_public(visibility: &Visibility, attributes: &[Attribute]) -> bool {
    matches!(visibility, Visibility::Public(_))
        && !attributes.iter().any(|attribute| text(attribute) == "#[doc(hidden)]")
}

fn text(tokens: impl ToTokens) -> String {
    let mut text = tokens.to_token_stream().to_string();
    for tight in ["::", "<", "(", "[", "#", "&", "?"] {
        text = text.replace(&format!("{tight} "), tight);
    }
    for tight in ["::", ":", "<", "(", "[", ",", ";"] {
        text = text.replace(&format!(" {tight}"), tight);
    }
    text.replace(" >", ">").replace(",)", ")").replace("(mut self", "(self")
}

/// The attributes that users can notice.
fn marks(attributes: &[Attribute]) -> String {
    let shows = |attribute: &&Attribute| {
        ["derive", "non_exhaustive"].iter().any(|name| attribute.path().is_ident(name))
    };
    attributes.iter().filter(shows).map(|attribute| format!(" {}", text(attribute))).collect()
}

fn exports(tree: &UseTree) -> Vec<String> {
    match tree {
        UseTree::Path(path) => exports(&path.tree),
        UseTree::Group(group) => group.items.iter().flat_map(exports).collect(),
        other => vec![text(other)],
    }
}

fn parse(path: &Path) -> Vec<Item> {
    syn::parse_file(&std::fs::read_to_string(path).unwrap()).unwrap().items
}

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

fn fields(owner: &str, fields: &Fields) -> Vec<String> {
    let public = fields.iter().filter(|field| is_public(&field.vis, &field.attrs));
    public
        .map(|field| format!("{owner}: field {} {}", text(&field.ident), text(&field.ty)))
        .collect()
}

fn member(item: &ImplItem) -> Option<String> {
    match item {
        ImplItem::Fn(it) if is_public(&it.vis, &it.attrs) => Some(text(&it.sig)),
        ImplItem::Const(it) if is_public(&it.vis, &it.attrs) => {
            Some(format!("const {}: {}", it.ident, text(&it.ty)))
        }
        _ => None,
    }
}

/// Each line starts with the name that it belongs to.
fn lines(item: &Item) -> Vec<String> {
    match item {
        Item::Struct(it) if is_public(&it.vis, &it.attrs) => {
            let head = format!("{}: struct{}{}", it.ident, text(&it.generics), marks(&it.attrs));
            [vec![head], fields(&it.ident.to_string(), &it.fields)].concat()
        }
        Item::Enum(it) if is_public(&it.vis, &it.attrs) => {
            let variants = it
                .variants
                .iter()
                .map(|variant| format!("{}: {}{}", it.ident, variant.ident, text(&variant.fields)));
            variants.chain([format!("{}: enum{}", it.ident, marks(&it.attrs))]).collect()
        }
        Item::Trait(it) if is_public(&it.vis, &it.attrs) => {
            let signature = |item: &TraitItem| {
                if let TraitItem::Fn(it) = item { Some(text(&it.sig)) } else { None }
            };
            let head = format!("trait{}: {}", text(&it.generics), text(&it.supertraits));
            it.items
                .iter()
                .filter_map(signature)
                .chain([head])
                .map(|line| format!("{}: {line}", it.ident))
                .collect()
        }
        Item::Fn(it) if is_public(&it.vis, &it.attrs) => {
            vec![format!("{}: {}", it.sig.ident, text(&it.sig))]
        }
        Item::Const(it) if is_public(&it.vis, &it.attrs) => {
            vec![format!("{}: const {}", it.ident, text(&it.ty))]
        }
        Item::Type(it) if is_public(&it.vis, &it.attrs) => {
            vec![format!("{}: type {}", it.ident, text(&it.ty))]
        }
        Item::Impl(it) => {
            let (owner, generics) = (&it.self_ty, &it.generics);
            let name = text(owner).split('<').next().unwrap().to_owned();
            match &it.trait_ {
                Some((_, path, _)) if text(path).starts_with("sealed") || text(path) == "Drop" => {
                    Vec::new()
                }
                Some((_, path, _)) => {
                    let (line, owners) = (
                        text(quote!(impl #generics #path for #owner)),
                        [name, text(&path.segments[0].ident)],
                    );
                    owners.map(|owner| format!("{owner}: {line}")).into()
                }
                None => it
                    .items
                    .iter()
                    .filter_map(member)
                    .map(|line| format!("{name}: {line}"))
                    .collect(),
            }
        }
        _ => Vec::new(),
    }
}

fn owner(line: &str) -> String {
    line.split(':').next().unwrap().to_owned()
}

/// The names that a layer exports from its root and its public modules.
fn public_names(folder: &Path, modules: &[&str]) -> BTreeSet<String> {
    let modules = modules.iter().map(|name| folder.join(name));
    let names = |item: Item| match item {
        Item::Use(it) if is_public(&it.vis, &it.attrs) => exports(&it.tree),
        Item::Impl(_) => Vec::new(),
        other => lines(&other).iter().map(|line| owner(line)).collect(),
    };
    modules.filter(|path| path.exists()).flat_map(|path| parse(&path)).flat_map(names).collect()
}

fn listing(layer: &str) -> BTreeSet<String> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(layer).join("src");
    let names = public_names(&folder, &["lib.rs", "api/builtin.rs", "transport/sim/mod.rs"]);
    // Their types have the same names as some in the root.
    let modules = [("raw", &["api/raw", "wire", "codec/shaped"][..]), ("margo", &["api/margo"])]
        .map(|(name, parts)| {
            (name, parts, public_names(&folder, &[&format!("api/{name}/mod.rs")]))
        });
    let mut listing = names.clone();
    for (module, _, names) in &modules {
        listing.extend(names.iter().map(|name| format!("{module}::{name}")));
    }
    for path in sources(&folder) {
        let is_in = |parts: &[&str]| parts.iter().any(|part| path.starts_with(folder.join(part)));
        let module = modules.iter().find(|(_, parts, _)| is_in(parts));
        let items = parse(&path);
        let namesake = |item: &Item| match item {
            Item::Struct(it) if !is_public(&it.vis, &it.attrs) => Some(it.ident.to_string()),
            _ => None,
        };
        let private: Vec<_> = items.iter().filter_map(namesake).collect();
        let is_private = |line: &String| {
            let is_for = |name: &String| line.contains(&format!(" for {name}<"));
            private.contains(&owner(line)) || module.is_some() && private.iter().any(is_for)
        };
        for line in items.iter().flat_map(lines).filter(|line| !is_private(line)) {
            if let Some((module, ..)) = module.filter(|(.., names)| names.contains(&owner(&line))) {
                listing.insert(format!("{module}::{line}"));
            } else if names.contains(&owner(&line)) {
                listing.insert(line);
            }
        }
    }
    listing.into_iter().map(|line| format!("{layer}::{line}\n")).collect()
}

#[test]
fn the_public_api_is_as_listed() {
    // A macro writes the setters, each named after its key.
    let settings = caloris::Config::default().to_json();
    let keys =
        settings.lines().filter_map(|line| Some(format!("setting {}\n", line.split('"').nth(1)?)));
    let metrics = caloris::Engine::new("sm").unwrap().statistics().to_prometheus();
    let metrics = metrics
        .lines()
        .filter_map(|line| Some(format!("metric {}\n", line.strip_prefix("# TYPE ")?)));
    let layers = ["fabric", "bulk", "rpc"].into_iter().flat_map(listing);
    let found: String = layers.chain(keys).chain(metrics).collect();
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/recorded/api.txt");
    if std::env::var_os("CALORIS_RECORD_API").is_some() {
        std::fs::write(&path, &found).unwrap();
    }
    let listed = std::fs::read_to_string(path).unwrap();
    let [found, listed] = [&found, &listed].map(|text| text.lines().collect::<BTreeSet<_>>());
    let [gone, new] = [(&listed, &found), (&found, &listed)]
        .map(|(one, other)| one.difference(other).collect::<Vec<_>>());
    assert!(
        gone.is_empty() && new.is_empty(),
        "gone: {gone:#?}\nnew: {new:#?}\nCALORIS_RECORD_API=1 records it"
    );
}

#[test]
fn every_kind_of_error_is_read_from_its_name() {
    let items = parse(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src/error.rs"));
    let Some(Item::Enum(kinds)) = items.iter().find(|it| matches!(it, Item::Enum(_))) else {
        panic!("`ErrorKind` has moved")
    };
    for name in kinds.variants.iter().map(|variant| variant.ident.to_string()) {
        let kind: caloris::ErrorKind = serde_json::from_value(name.clone().into()).unwrap();
        assert_eq!(format!("{kind:?}"), name);
    }
}
