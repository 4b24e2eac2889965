//! Writing the client and the registration.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::{Error, Ident, ItemTrait, LitStr, Result, TraitItem, parse_quote};

use crate::method::{Half, Method, Parameter, Place, split_on_conditions};

pub fn service(options: TokenStream, item: TokenStream) -> Result<TokenStream> {
    let is_evolving = syn::parse2::<Ident>(options.clone()).is_ok_and(|word| word == "evolving");
    if !options.is_empty() && !is_evolving {
        return Err(Error::new_spanned(options, "the only option of `service` is `evolving`"));
    }
    let mut service: ItemTrait =
        syn::parse2(item).map_err(|error| Error::new(error.span(), "`service` goes on a trait"))?;
    if !service.generics.params.is_empty() {
        return Err(Error::new_spanned(&service.generics, "a service cannot be generic"));
    }
    let mut methods = Vec::new();
    for item in std::mem::take(&mut service.items) {
        let TraitItem::Fn(method) = item else {
            return Err(Error::new_spanned(item, "a service holds only methods"));
        };
        for mut method in split_on_conditions(&method)? {
            methods.push(Method::extract(&mut method)?);
            service.items.push(TraitItem::Fn(method));
        }
    }
    methods.iter_mut().for_each(|method| method.is_evolving |= is_evolving && !method.is_unchecked);
    let (visibility, name) = (service.vis.clone(), service.ident.clone());
    let client = format_ident!("{name}Client");
    let mut pools = Vec::new();
    for method in &methods {
        match &method.place {
            Place::Pool(pool) if !pools.contains(&pool) => pools.push(pool),
            _ => {}
        }
    }
    let (pools, registrations) =
        (pools.into_iter(), methods.iter().map(|method| registration(method, &client)));
    let [engine, provider, rollback] = ["engine", "provider", "rollback"].map(hidden);
    service.items.push(parse_quote! {
        /// Serves this instance in `provider`. The pools come in the order in which the trait first names them.
        ///
        /// If it fails, as for a name that has a handler already, none of its handlers stays.
        fn register(
            self: ::std::sync::Arc<Self>,
            #engine: &::caloris::Engine,
            #provider: ::caloris::Provider,
            #(#pools: &::caloris::ThreadPool,)*
        ) -> ::caloris::Result<()>
        where
            Self: ::core::marker::Sized + ::core::marker::Send + ::core::marker::Sync + 'static,
        {
            let mut #rollback = ::caloris::__private::Rollback::new(#engine);
            #(#registrations)*
            #rollback.dismiss();
            ::core::result::Result::Ok(())
        }
    });
    let (calls, doc) =
        (methods.iter().map(|method| call(method, &name)), format!("Calls a peer's [`{name}`]."));
    Ok(quote! {
        #service

        #[doc = #doc]
        #[derive(Clone, Debug)]
        #visibility struct #client {
            peer: ::caloris::Peer,
            provider: ::caloris::Provider,
        }

        impl #client {
            /// The service in the peer's provider 0.
            pub fn new(peer: ::caloris::Peer) -> Self {
                Self { peer, provider: ::caloris::Provider(0) }
            }

            /// The service in another provider.
            #[must_use]
            pub fn at(self, provider: ::caloris::Provider) -> Self {
                Self { provider, ..self }
            }

            #(#calls)*
        }
    })
}

/// A name that cannot clash with the user's.
fn hidden(name: &str) -> Ident {
    Ident::new(name, Span::mixed_site())
}

fn constant(method: &Method) -> Ident {
    Ident::new(&method.name.unraw().to_string().to_uppercase(), method.name.span())
}

/// One argument travels as itself, and any other number as a tuple.
fn tuple(parts: Vec<TokenStream>) -> TokenStream {
    if let [only] = &parts[..] { only.clone() } else { quote!((#(#parts),*)) }
}

fn call(method: &Method, service: &Ident) -> TokenStream {
    let Method { name, docs, conditions, parameters, reply, .. } = method;
    let (constant, given_name) = (constant(method), method.wire_name.as_ref().map(LitStr::value));
    let wire_name = given_name.unwrap_or_else(|| format!("{service}.{}", name.unraw()));
    let travels_as = |Parameter { kind, has_default, .. }: &Parameter| match has_default {
        true => quote!(::caloris::Defaulted<#kind>),
        false => quote!(#kind),
    };
    let arguments = tuple(parameters.iter().map(travels_as).collect());
    let values = tuple(
        parameters
            .iter()
            .map(|Parameter { name, kind, .. }| quote!(::caloris::__private::encoded_as::<#kind, _>(#name)))
            .collect(),
    );
    let inputs = parameters.iter().map(
        |Parameter { name, kind, .. }| quote!(#name: &(impl ::caloris::EncodesAs<#kind> + ?::core::marker::Sized)),
    );
    let (unchecked, doc) =
        (method.is_unchecked.then(|| quote!(.unchecked())), format!("The RPC `{wire_name}`."));
    let evolving = method.is_evolving.then(|| quote!(.evolving()));
    let idempotent = method.is_idempotent.then(|| quote!(.idempotent()));
    let verb = if method.is_one_way { quote!(notify) } else { quote!(call) };
    quote! {
        #(#conditions)*
        #[doc = #doc]
        pub const #constant: ::caloris::Rpc<#arguments, #reply> = ::caloris::Rpc::new(#wire_name) #unchecked #evolving #idempotent;

        #(#conditions)*
        #(#docs)*
        pub fn #name(&self, #(#inputs),*) -> ::caloris::Call<'_, #reply> {
            self.peer.#verb(Self::#constant.at(self.provider), &::caloris::__private::Twin::new(#values))
        }
    }
}

fn registration(method: &Method, client: &Ident) -> TokenStream {
    let (name, constant) = (&method.name, constant(method));
    let [engine, provider, rollback, service, request] =
        ["engine", "provider", "rollback", "service", "request"].map(hidden);
    let [sender, receiver, responder, threads] =
        ["sender", "receiver", "responder", "threads"].map(hidden);
    let halves =
        method.halves.iter().map(|it| if *it == Half::Sender { &sender } else { &receiver });
    let names: Vec<_> = method.parameters.iter().map(|it| &it.name).chain(halves).collect();
    let binding = |Parameter { name, has_default, .. }: &Parameter| match has_default {
        true => quote!(::caloris::Defaulted(#name)),
        false => quote!(#name),
    };
    let pattern = tuple(method.parameters.iter().map(binding).collect());
    let (bound, passed) = if method.takes_request {
        (quote!(#request), Some(quote!(#request,)))
    } else {
        (quote!(_), None)
    };
    let (rpc, run) = (
        quote!(#client::#constant.at(#provider)),
        quote!(Self::#name(&#service, #passed #(#names),*)),
    );
    // A half that the method does not take is dropped before it runs.
    let [sender, receiver] = [(Half::Sender, &sender), (Half::Receiver, &receiver)]
        .map(|(half, name)| if method.halves.contains(&half) { quote!(#name) } else { quote!(_) });
    let channel = |body| quote_spanned!(name.span()=> #engine.handle_channel(#rpc, move |#bound, #pattern, #sender, #receiver| async move { #body }));
    let handle = match &method.place {
        Place::Inline if !method.halves.is_empty() => channel(run),
        Place::Future if !method.halves.is_empty() => channel(quote!(#run.await)),
        Place::Pool(pool) if !method.halves.is_empty() => {
            let handle = channel(quote!(#threads.run(move || #run).await?));
            quote!({ let #threads = ::core::clone::Clone::clone(#pool); #handle })
        }
        Place::Inline if method.is_fallible || method.takes_request => {
            let outcome =
                if method.is_fallible { run } else { quote!(::core::result::Result::Ok(#run)) };
            quote_spanned!(name.span()=> #engine.handle_deferred(#rpc, move |#bound, #pattern, #responder| #responder.send(#outcome)))
        }
        Place::Inline => quote_spanned!(name.span()=> #engine.handle(#rpc, move |#pattern| #run)),
        Place::Future => {
            quote_spanned!(name.span()=> #engine.handle_async(#rpc, move |#bound, #pattern| async move { #run.await }))
        }
        Place::Pool(pool) => {
            quote_spanned!(name.span()=> #engine.handle_on(#pool, #rpc, move |#bound, #pattern| #run))
        }
    };
    let conditions = &method.conditions;
    quote! {
        #(#conditions)*
        {
            let #service = ::std::sync::Arc::clone(&self);
            (#handle)?;
            #rollback.note(#rpc);
        }
    }
}
