//! A process that plays one role in a fault test.

mod clients;
mod fork;
mod handicaps;
mod networks;
mod shortage;

use caloris::Engine;
use caloris_faults::{Role, Script, daemon, service};

fn main() {
    // libfabric's sockets are not closed on `exec`, and other tests in the parent have some.
    // SAFETY: nothing in this process owns a descriptor yet.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    let script =
        std::env::args().nth(1).expect("the fault tests start this program, with a script");
    let Script { role, address, config, handicaps } = serde_json::from_str(&script).unwrap();
    let address = address.as_str();
    handicaps.iter().for_each(handicaps::before_starting);
    // It comes second, since changing the user clears it. A handicap may forbid it.
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
    match role {
        Role::Serve | Role::Daemon => {
            let engine = Engine::listen_with(address, config).unwrap();
            service::register(&engine).unwrap();
            if matches!(role, Role::Daemon) {
                daemon::register(&engine).unwrap();
            }
            handicaps.iter().for_each(handicaps::after_starting);
            println!("{}", engine.address().unwrap());
            engine.serve().unwrap();
        }
        Role::Transfer { in_flight } => clients::transfer(address, config, in_flight),
        Role::Flood { calls } => clients::flood(address, config, calls),
        Role::Crowd { engines } => clients::crowd(address, &config, engines),
        Role::MoveBothWays => clients::move_both_ways(address, config),
        Role::BeRefused => clients::be_refused(address, config),
        Role::Snoop => clients::snoop(address, config),
        Role::Fork => fork::run(address, config),
        Role::CallEveryone => clients::call_everyone(address, config),
        Role::WatchMappings => clients::watch_mappings(address, config),
        Role::CutTheLink => networks::cut_the_link(address, config),
        Role::VanishBeforeTheReply => networks::vanish_before_the_reply(address, &config),
        Role::UseLinkLocalAddresses => networks::use_link_local_addresses(),
        Role::MoveTheServer => networks::move_the_server(address, &config),
        Role::RunOutOfDescriptors => shortage::descriptors(address, config),
        Role::RunOutOfLockedMemory => shortage::locked_memory(address, config),
        Role::RunOutOfAddressSpace => shortage::address_space(address, config),
    }
}
