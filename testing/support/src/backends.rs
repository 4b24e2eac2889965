//! The back ends that the suites of all three layers run on.

use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use caloris_fabric::sim::{Network, Weather};
use caloris_fabric::{Endpoint, ErrorKind, Settings, Time};

#[derive(Clone)]
pub struct Backend {
    /// An address to listen on, which picks a free name or port.
    pub address: String,
    pub network: Option<Network>,
    pub libfabric: Option<PathBuf>,
}

impl Backend {
    pub fn real(address: &str) -> Option<Self> {
        Some(Self { address: address.into(), network: None, libfabric: None })
    }

    pub fn libfabric(address: &str) -> Option<Self> {
        match Endpoint::new(&address.parse().unwrap(), Settings::default()) {
            Err(missing) if missing.kind() == ErrorKind::Unsupported => {
                skip(format_args!("{address} is not available"));
                None
            }
            _ => Self::real(address),
        }
    }

    /// One of the providers in `strict_provider.c`.
    pub fn strict(provider: &str) -> Option<Self> {
        static LIBRARY: LazyLock<Option<PathBuf>> = LazyLock::new(crate::strict::build);
        let Some(library) = &*LIBRARY else {
            skip("the strict provider needs a C compiler and libfabric's headers");
            return None;
        };
        Some(Self {
            address: format!("ofi+{provider}"),
            network: None,
            libfabric: Some(library.clone()),
        })
    }

    /// Whether a new endpoint can listen where an old one did. An adapter picks its own names,
    /// `shm` takes a name only once in a process, and `rxd` crashes on its predecessor's packets.
    pub fn can_choose_address(&self) -> bool {
        self.libfabric.is_none()
            && self.address != "ofi+shm"
            && !self.address.starts_with("ofi+udp")
    }

    /// The user's own network. Without one, the tests run over IPv6.
    pub fn from_environment() -> Option<Self> {
        match std::env::var("CALORIS_TEST_ADDRESS") {
            Ok(address) => Self::real(&address),
            Err(_) if std::net::TcpListener::bind("[::1]:0").is_ok() => Self::real("tcp://[::1]"),
            Err(_) => Self::real("tcp://localhost"),
        }
    }

    pub fn simulated(remote_reads: bool) -> Option<Self> {
        let (network, mut weather) = (Network::new(7), Weather::default());
        (weather.choppy, weather.remote_reads) = (true, remote_reads);
        weather.max_delay = Duration::from_micros(30);
        network.set_weather(weather);
        Some(Self { address: "sim".into(), network: Some(network), libfabric: None })
    }

    pub fn settings(&self) -> Settings {
        let mut settings = Settings::default();
        settings.network = self.network.clone();
        settings.libfabric = self.libfabric.clone().unwrap_or(settings.libfabric);
        settings
    }

    pub fn listen(&self, settings: Settings) -> Endpoint {
        Endpoint::listen(&self.address.parse().unwrap(), settings).unwrap()
    }

    /// The time. A virtual clock moves on a little with each look.
    pub fn tick(&self) -> Time {
        self.network.as_ref().map_or_else(Time::now, |network| {
            network.advance(Duration::from_micros(10));
            network.now()
        })
    }
}

/// Runs each of the named functions as a test on each real transport.
#[macro_export]
macro_rules! on_real_backends {
    ($($test:ident),* $(,)?) => {
        $crate::on_backend!(sm, real("sm"), $($test)*);
        $crate::on_backend!(tcp, real("tcp://127.0.0.1"), $($test)*);
        $crate::on_backend!(ofi_tcp, libfabric("ofi+tcp://127.0.0.1"), $($test)*);
        $crate::on_backend!(ofi_shm, libfabric("ofi+shm"), $($test)*);
        $crate::on_backend!(ofi_rxd, libfabric("ofi+udp;ofi_rxd://127.0.0.1"), $($test)*);
        $crate::on_backend!(yours, from_environment(), $($test)*);
    };
}

/// The same, and on the strict providers and the simulated network.
#[macro_export]
macro_rules! on_every_backend {
    ($($test:ident),* $(,)?) => {
        $crate::on_real_backends!($($test),*);
        $crate::on_backend!(strict, strict("strict"), $($test)*);
        $crate::on_backend!(strict_offsets, strict("strict_offsets"), $($test)*);
        $crate::on_backend!(strict_messages, strict("strict_messages"), $($test)*);
        $crate::on_backend!(strict_cxi, strict("cxi"), $($test)*);
        $crate::on_backend!(sim, simulated(false), $($test)*);
        $crate::on_backend!(sim_rdma, simulated(true), $($test)*);
    };
}

/// Runs each of the named functions as a test on one back end.
#[macro_export]
macro_rules! on_backend {
    ($module:ident, $make:ident $arguments:tt, $($test:ident)*) => {
        mod $module {$(
            #[test]
            fn $test() {
                if let Some(backend) = $crate::backends::Backend::$make $arguments {
                    super::$test(backend);
                }
            }
        )*}
    };
}

/// Says that a test cannot run here. CI has everything, so there that is a failure.
pub fn skip(why: impl std::fmt::Display) {
    assert!(std::env::var_os("CALORIS_NO_SKIPS").is_none(), "this test may not be skipped: {why}");
    // Unlike `eprintln!`, this is not captured.
    let _ =
        std::io::Write::write_all(&mut std::io::stderr(), format!("skipped: {why}\n").as_bytes());
}
