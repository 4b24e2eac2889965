//! The `service` attribute. Use it as `caloris::service`.

mod expand;
mod method;

use proc_macro::TokenStream;

/// Writes the constants, a client and the registration for a trait's methods.
///
/// For a trait `Store`, it adds `StoreClient`, which has a constant and a method for each RPC, and
/// gives the trait a method `register`. A method `put` is called `"Store.put"` on the wire.
///
/// | a method that is | runs | returns |
/// |---|---|---|
/// | plain | inline | its reply, or `caloris::Result` of it |
/// | `async` | as a future on the driving thread | `caloris::Result` of its reply |
/// | `#[on(disk)]` | on the pool that `register` is given as `disk` | `caloris::Result` of its reply |
///
/// Each may take a `Request` after `&self`. `#[idempotent]` lets a retry repeat a call that may have run.
/// `#[one_way]` makes the client not wait for the
/// handler, and `#[unchecked]` leaves out the check of the types. Write a type of your own that is
/// called `Request` as `self::Request`.
///
/// A method that is marked `#[channel]` takes a `Sender<Down>`, a `Receiver<Up>` or both as its last
/// parameters, and returns `caloris::Result<()>`. The client's method then gives a call to `open`.
///
/// `#[service(evolving)]` lets the types of all its methods change between versions, and `#[evolving]`
/// those of one. Such a method may get more parameters at its end, each an `Option` or marked
/// `#[serde(default)]`. `#[name("Store.put")]` sets a method's whole name on the wire, so that the method
/// or the trait can be renamed.
///
/// `register` takes the engine, the provider, and the pools in the order in which the trait first
/// names them. The method names `new`, `at`, `register`, `unregister`, `peer` and `provider` are
/// reserved.
#[proc_macro_attribute]
pub fn service(options: TokenStream, item: TokenStream) -> TokenStream {
    expand::service(options.into(), item.into())
        .unwrap_or_else(syn::Error::into_compile_error)
        .into()
}
