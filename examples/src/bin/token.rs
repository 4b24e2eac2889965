//! Checks a token for each RPC, and tells the handler whose it is.

use std::sync::Arc;

use caloris::{Engine, Error, ErrorKind, Provider, Request, Result, builtin};

#[caloris::service]
trait Notes {
    fn read(&self, request: Request) -> String;
    fn erase(&self);
}

struct Notebook;

impl Notes for Notebook {
    fn read(&self, request: Request) -> String {
        format!("a note for {}", request.attachment::<User>().map_or("nobody", |user| user.name))
    }

    fn erase(&self) {}
}

struct User {
    name: &'static str,
    may_erase: bool,
}

/// It sees the built-in RPCs too, so they need a token as well.
fn authorise(request: &Request) -> Result<User> {
    // A real service would look the token's hash up. Nothing encrypts it on its way.
    let user = match request.metadata("token") {
        Some("4f1c") => User { name: "a reader", may_erase: false },
        Some("9be2") => User { name: "the owner", may_erase: true },
        _ => return Err(Error::refused(ErrorKind::Denied, "it needs a valid token")),
    };
    match request.rpc() == NotesClient::ERASE.name() && !user.may_erase {
        true => Err(Error::refused(ErrorKind::Denied, format!("{} may not erase", user.name))),
        false => Ok(user),
    }
}

fn main() -> Result<()> {
    let engine = Engine::listen("sm")?;
    engine.intercept(authorise);
    Arc::new(Notebook).register(&engine, Provider(0))?;

    let stranger = engine.peer(engine.address().unwrap())?;
    println!("no token: {:?}", stranger.call(builtin::PING, &0).wait().map_err(|why| why.kind()));
    for token in ["4f1c", "9be2"] {
        let notes = NotesClient::new(stranger.with_metadata("token", token));
        println!(
            "{}, erasing: {:?}",
            notes.read().wait()?,
            notes.erase().wait().map_err(|it| it.kind())
        );
    }
    engine.shutdown().wait()
}
