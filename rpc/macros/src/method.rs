//! Reading one method of a service.

use syn::{
    Error, FnArg, GenericArgument, Ident, LitStr, Pat, PathArguments, Result, ReturnType,
    TraitItemFn, Type, parse_quote,
};

/// The client and the trait have methods of these names, or may get them.
const TAKEN: [&str; 6] = ["new", "at", "register", "unregister", "peer", "provider"];

pub enum Place {
    Inline,
    Future,
    Pool(Ident),
}

pub struct Method {
    pub name: Ident,
    pub docs: Vec<syn::Attribute>,
    /// Its `#[cfg]` attributes.
    pub conditions: Vec<syn::Attribute>,
    pub place: Place,
    pub takes_request: bool,
    pub parameters: Vec<Parameter>,
    pub reply: Type,
    /// Whether it returns `caloris::Result` of its reply.
    pub is_fallible: bool,
    /// The halves of a channel that it takes, in their order.
    pub halves: Vec<Half>,
    pub is_idempotent: bool,
    pub is_one_way: bool,
    pub is_unchecked: bool,
    pub is_evolving: bool,
    /// Its whole name on the wire, if it is given one.
    pub wire_name: Option<LitStr>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Half {
    Sender,
    Receiver,
}

pub struct Parameter {
    pub name: Ident,
    pub kind: Type,
    /// A caller that does not have it gives it its default.
    pub has_default: bool,
}

/// Takes `#[serde(default)]` off a parameter, and returns whether it was there.
fn take_default(input: &mut FnArg) -> Result<bool> {
    let FnArg::Typed(input) = input else { return Ok(false) };
    match input.attrs.extract_if(.., |attribute| attribute.path().is_ident("serde")).last() {
        None => Ok(false),
        Some(it) if it.parse_args::<Ident>().is_ok_and(|word| word == "default") => Ok(true),
        Some(it) => Err(Error::new_spanned(it, "a parameter takes only `#[serde(default)]`")),
    }
}

/// A method with `#[cfg]` on a parameter becomes two, with and without it, since its RPC's type differs.
pub fn split_on_conditions(method: &TraitItemFn) -> Result<Vec<TraitItemFn>> {
    let mut with = method.clone();
    let conditional = with.sig.inputs.iter_mut().enumerate().find_map(|(position, input)| {
        let FnArg::Typed(input) = input else { return None };
        Some((position, input.attrs.extract_if(.., |it| it.path().is_ident("cfg")).next()?))
    });
    let Some((position, attribute)) = conditional else { return Ok(vec![with]) };
    let (condition, mut without) = (&attribute.meta.require_list()?.tokens, with.clone());
    let inputs = without.sig.inputs.into_iter().enumerate();
    without.sig.inputs = inputs.filter(|(at, _)| *at != position).map(|(_, it)| it).collect();
    without.attrs.push(parse_quote!(#[cfg(not(#condition))]));
    with.attrs.push(attribute);
    Ok([split_on_conditions(&with)?, split_on_conditions(&without)?].concat())
}

fn last_segment(kind: &Type) -> Option<&syn::PathSegment> {
    if let Type::Path(path) = kind { path.path.segments.last() } else { None }
}

/// A user's own type of that name is told apart by its path, as in `self::Request`.
fn is_caloris(kind: &Type, name: &str) -> bool {
    let Type::Path(path) = kind else { return false };
    let names: Vec<_> =
        path.path.segments.iter().map(|segment| segment.ident.to_string()).collect();
    names == [name] || names == ["caloris", name]
}

/// The `T` of `name<T>`.
fn only_argument(kind: &Type, name: &str) -> Option<Type> {
    let PathArguments::AngleBracketed(arguments) =
        &last_segment(kind).filter(|last| last.ident == name)?.arguments
    else {
        return None;
    };
    match arguments.args.iter().collect::<Vec<_>>()[..] {
        [GenericArgument::Type(success)] => Some(success.clone()),
        _ => None,
    }
}

impl Method {
    /// Takes caloris's attributes off the method, and makes its future `Send`.
    pub fn extract(method: &mut TraitItemFn) -> Result<Self> {
        let mut take =
            |name| method.attrs.extract_if(.., |attribute| attribute.path().is_ident(name)).last();
        let (pool, is_one_way, is_unchecked) =
            (take("on"), take("one_way").is_some(), take("unchecked").is_some());
        let [is_evolving, is_idempotent, is_channel] =
            ["evolving", "idempotent", "channel"].map(|name| take(name).is_some());
        let wire_name = take("name").map(|attribute| attribute.parse_args()).transpose()?;
        let defaults =
            method.sig.inputs.iter_mut().map(take_default).collect::<Result<Vec<_>>>()?;
        let signature = &method.sig;
        let fault = |at: &dyn quote::ToTokens, why: &str| Err(Error::new_spanned(at, why));
        if TAKEN.iter().any(|taken| signature.ident == taken) {
            return fault(
                &signature.ident,
                "this name is reserved for the generated code; choose another",
            );
        }
        if !signature.generics.params.is_empty() {
            return fault(
                &signature.generics,
                "an RPC cannot be generic: both sides have to know its types",
            );
        }
        if !signature
            .receiver()
            .is_some_and(|own| own.reference.is_some() && own.mutability.is_none())
        {
            return fault(
                &signature.ident,
                "an RPC takes `&self`: calls share the service, so keep what changes in a `Mutex`",
            );
        }
        if is_evolving && is_unchecked {
            return fault(&signature.ident, "a method is `evolving` or `unchecked`, not both");
        }
        let place = match (pool, signature.asyncness) {
            (Some(pool), Some(_)) => {
                return fault(
                    &pool,
                    "a method is `async` or runs on a pool, not both; an async one can await `pool.run`",
                );
            }
            (Some(pool), None) => Place::Pool(pool.parse_args()?),
            (None, Some(_)) => Place::Future,
            (None, None) => Place::Inline,
        };
        let (mut takes_request, mut parameters) = (false, Vec::new());
        let (mut halves, mut values): (Vec<_>, [Type; 2]) =
            (Vec::new(), [parse_quote!(()), parse_quote!(())]);
        for (position, input) in signature.inputs.iter().enumerate() {
            let FnArg::Typed(input) = input else { continue };
            let is_request = is_caloris(&input.ty, "Request");
            let half = [(Half::Sender, "Sender"), (Half::Receiver, "Receiver")]
                .into_iter()
                .find_map(|(half, name)| {
                    Some((half, only_argument(&input.ty, name).filter(|_| is_channel)?))
                });
            match (&*input.pat, &*input.ty) {
                _ if is_request && position == 1 => takes_request = true,
                _ if is_request => {
                    return fault(input, "a `Request` comes right after `&self`");
                }
                _ if let Some((half, value)) = half
                    && !halves.contains(&half) =>
                {
                    values[half as usize] = value;
                    halves.push(half);
                }
                _ if !halves.is_empty() => {
                    return fault(
                        input,
                        "a channel's `Sender` and `Receiver` come last, once each",
                    );
                }
                (_, Type::Reference(_) | Type::ImplTrait(_)) => {
                    return fault(
                        &input.ty,
                        "an argument is an owned type, such as `String`; callers can still pass a `&str`",
                    );
                }
                (Pat::Ident(name), kind) => parameters.push(Parameter {
                    name: name.ident.clone(),
                    kind: kind.clone(),
                    has_default: defaults[position],
                }),
                (pattern, _) => return fault(pattern, "give the argument a plain name"),
            }
        }
        let output: Type = if let ReturnType::Type(_, kind) = &signature.output {
            (**kind).clone()
        } else {
            parse_quote!(())
        };
        let success = only_argument(&output, "Result");
        let is_fallible = success.is_some();
        let mut reply = match (&place, success) {
            (Place::Inline, None) => output.clone(),
            (_, Some(success)) => success,
            (_, None) => {
                return fault(
                    &signature.ident,
                    "a method that is `async` or `#[on(pool)]` returns `caloris::Result<Reply>`",
                );
            }
        };
        let is_unit = |kind: &Type| matches!(kind, Type::Tuple(tuple) if tuple.elems.is_empty());
        if is_channel {
            if halves.is_empty() || !is_unit(&reply) || !is_fallible {
                let why = "a channel's method takes a `Sender`, a `Receiver` or both, and returns `caloris::Result<()>`";
                return fault(&signature.ident, why);
            }
            let [down, up] = values;
            reply = parse_quote!(::caloris::Channel<#up, #down>);
        }
        if is_one_way && !is_unit(&reply) {
            return fault(&reply, "a one-way call has no reply");
        }
        let name = signature.ident.clone();
        if method.sig.asyncness.take().is_some() {
            method.sig.output = parse_quote!(-> impl ::core::future::Future<Output = #output> + ::core::marker::Send);
            method.default = method.default.take().map(|body| parse_quote!({ async move #body }));
        }
        let [docs, conditions] = ["doc", "cfg"].map(|name| {
            method
                .attrs
                .iter()
                .filter(|attribute| attribute.path().is_ident(name))
                .cloned()
                .collect()
        });
        Ok(Self {
            name,
            docs,
            conditions,
            place,
            takes_request,
            parameters,
            reply,
            is_fallible,
            halves,
            is_idempotent,
            is_one_way,
            is_unchecked,
            is_evolving,
            wire_name,
        })
    }
}
