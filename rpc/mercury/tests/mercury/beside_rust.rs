//! Rust and C calling each other, through `caloris::margo`.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use caloris::{Engine, ErrorKind, Info, Provider, builtin, margo};
use caloris_testing::backends::Backend;

use crate::build::{compile_c, run, source, target};

struct Server(Child);

impl Server {
    /// With the address that it prints.
    fn start(program: &Path, address: &str) -> (Self, String) {
        let child = Command::new(program).arg(address).stdout(Stdio::piped()).spawn();
        let mut server = Self(child.expect("`cargo test` builds it, unless one test is named"));
        let address = BufReader::new(server.0.stdout.take().unwrap()).lines().next();
        (server, address.unwrap().unwrap())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

fn the_example_daemon_pulls_and_pushes_for_its_c_client(backend: Backend) {
    static CLIENT: LazyLock<Option<PathBuf>> =
        LazyLock::new(|| compile_c("blobs_client", &[source("examples/blobs_client.c")]));
    let Some(client) = &*CLIENT else { return };
    let (mut daemon, address) = Server::start(&target().join("examples/blobs"), &backend.address);
    let printed = run(Command::new(client).arg(address));
    assert_eq!(
        printed,
        "the daemon pulled 1048576 bytes\nthe daemon pushed 1048576 bytes\nthey are equal\n"
    );
    assert!(daemon.0.wait().unwrap().success());
}

fn rust_calls_a_c_server_and_tells_its_rpcs_apart(backend: Backend) {
    type Arguments = (i16, Option<String>, Option<String>, Option<margo::Bulk>);
    const SUM: margo::Rpc<Arguments, (i64, Option<String>)> = margo::Rpc::new("sum");
    static PROGRAM: LazyLock<Option<PathBuf>> =
        LazyLock::new(|| compile_c("margo_server", &[source("tests/mercury/margo_server.c")]));
    let Some(program) = &*PROGRAM else { return };
    let (mut server, address) = Server::start(program, &backend.address);
    let engine = Engine::new(&address).unwrap();
    let (peer, exposed) =
        (engine.peer(&address).unwrap(), engine.expose(vec![2u8; 100_000]).unwrap());
    let arguments = (-5, Some("héllo".into()), None, Some(exposed.remote().into()));

    let reply = engine.block_on(SUM.at(Provider(7)).call(&peer, &arguments)).unwrap();
    assert_eq!(reply.unwrap(), (199_995, Some("héllo".into())));
    let absent = SUM.at(Provider(8)).call(&peer, &arguments).wait().unwrap_err();
    assert_eq!(absent.kind(), ErrorKind::UnknownProvider);

    let info = Info::from_json(&peer.call(builtin::INFO, &()).wait().unwrap()).unwrap();
    let rpcs = info.statistics.rpcs.iter().filter(|rpc| !rpc.name.starts_with("caloris."));
    assert_eq!(
        Vec::from_iter(rpcs.map(|it| (&*it.name, it.provider.0, &*it.signature, it.count))),
        [
            ("mercury.597728", 0, "ab", 0),
            ("margo.1c8857ad", 7, "a C handler", 1),
            ("margo.1c8857ad", 65535, "a C handler", 0)
        ]
    );

    let refused = SUM.call(&peer, &arguments).wait().unwrap_err();
    assert!(refused.to_string().contains("`hg_return_t` 1"), "{refused}");
    assert!(server.0.wait().unwrap().success());
}

macro_rules! on {
    ($($module:ident $make:ident $address:literal,)*) => {$(
        caloris_testing::on_backend!($module, $make($address),
            the_example_daemon_pulls_and_pushes_for_its_c_client
            rust_calls_a_c_server_and_tells_its_rpcs_apart);
    )*};
}
on!(sm real "sm", tcp real "tcp://127.0.0.1", ofi_tcp libfabric "ofi+tcp://127.0.0.1",);
