//! Who gets in, and what they can see.

use caloris::builtin::INFO;
use caloris::{Config, Engine, ErrorKind};
use caloris_faults::service::*;
use caloris_faults::{Handicap, Role, Script, fails};

use crate::backends::Backend;
use crate::puppet::{Puppet, is_root, state};

mod on_every_provider {
    use super::*;

    on_real_backends!(only_peers_that_prove_the_key_get_in);
}

on_three_backends!(under_secrecy_a_client_reads_only_what_it_was_given);

const SECRET: &str = "correct horse battery staple";

fn refusal(server: &Puppet, config: Config, handicaps: &[Handicap]) -> String {
    Puppet::start(Role::BeRefused, &server.address, config, handicaps).line()
}

#[test]
fn sm_admits_other_users_only_if_both_sides_allow_it() {
    if !is_root() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let (nobody, allowing) = (&[Handicap::AnotherUser], Config::default().allow_other_users(true));
    for (servers, clients) in
        [(Config::default(), allowing.clone()), (allowing.clone(), Config::default())]
    {
        let refusal = refusal(&Puppet::server("sm", servers), clients, nobody);
        assert!(
            refusal.starts_with("Denied") && refusal.contains("`allow_other_users`"),
            "{refusal}"
        );
    }
    for address in ["sm".into(), format!("sm://{}/socket", folder.path().display())] {
        let server = Puppet::server(&address, allowing.clone());
        Puppet::start(Role::MoveBothWays, &server.address, allowing.clone(), nobody).succeeds();
    }
}

fn under_secrecy_a_client_reads_only_what_it_was_given(backend: Backend) {
    let allowing = Config::default().allow_other_users(true);
    let snoop = |secrecy, handicaps| {
        let server = Puppet::server(&backend.address, allowing.clone().secrecy(secrecy));
        let (_engine, peer) = server.connect();
        peer.call(EXPOSE, &1).wait().unwrap();
        assert_eq!(peer.call(INFO, &()).wait().is_err(), secrecy);
        Puppet::start(Role::Snoop, &server.address, allowing.clone(), handicaps).line()
    };
    assert!(snoop(false, &[]).starts_with("1 guessed"), "without secrecy, the trick works");
    assert_eq!(snoop(true, &[]), "0 guessed, 0 mapped, 0 read");
    if is_root() {
        assert_eq!(snoop(true, &[Handicap::AnotherUser]), "0 guessed, 0 mapped, 0 read");
    }
}

fn only_peers_that_prove_the_key_get_in(backend: Backend) {
    let folder = tempfile::tempdir().unwrap();
    let with_key = |name: &str, secret: &str| {
        std::fs::write(folder.path().join(name), secret).unwrap();
        Config::default().key_file(folder.path().join(name))
    };
    let script = Script {
        role: Role::Serve,
        address: backend.address.clone(),
        config: Config::default(),
        handicaps: Vec::new(),
    };
    let server = Puppet::start_with(script, &[("CALORIS_KEY", SECRET)]);
    let right = with_key("right", &format!("{SECRET}\n"));
    let (engine, peer) = caloris_faults::connect(&server.address, right.clone());
    let remote = peer.call(EXPOSE, &1).wait().unwrap();

    for (config, says) in [
        (Config::default(), "has none"),
        (with_key("wrong", "incorrect horse battery"), "different keys"),
    ] {
        let stranger = Engine::new_with(&server.address, config).unwrap();
        fails(
            stranger.peer(&server.address).unwrap().call(ECHO, &1).wait(),
            ErrorKind::Denied,
            says,
        );
        fails(stranger.pull(&remote, vec![0u8; CHUNK]).wait(), ErrorKind::Denied, says);
    }
    assert_eq!(state(&peer).usage.connections, 1);
    let impostor = Puppet::server(&backend.address, Config::default());
    fails(
        engine.peer(&impostor.address).unwrap().call(ECHO, &1).wait(),
        ErrorKind::Denied,
        "has none",
    );

    let shown = [
        format!("{engine:?} {:?}", engine.config()),
        engine.config().to_json(),
        peer.call(INFO, &()).wait().unwrap(),
    ];
    assert!(!shown.concat().contains("horse"));
    fails(
        Engine::new_with("sm", with_key("short", "horse")),
        ErrorKind::InvalidConfig,
        "at least 16 bytes",
    );
}
