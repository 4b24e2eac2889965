//! This has a process to itself, so that the count of descriptors is its own.

use caloris_fabric::{Endpoint, Events, Settings, Time};

fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn shards_leave_no_descriptor_behind_in_whichever_order_they_go() {
    let before = open_descriptors();
    for address in ["sm", "tcp://127.0.0.1"].map(|text| text.parse().unwrap()) {
        for goes_first in 0..3 {
            let server = Endpoint::listen(&address, Settings::default()).unwrap();
            let mut shards = server.into_shards(3).unwrap();
            let mut clients =
                [(); 6].map(|()| Endpoint::new(&address, Settings::default()).unwrap());
            for client in &mut clients {
                client.connect(shards[0].address().unwrap(), Time::now()).unwrap();
            }
            // The last shard's connections are still in its queue.
            for shard in [0, 0, 0, 1] {
                shards[shard].poll(Time::now(), &mut Events::new());
            }
            shards.rotate_left(goes_first);
        }
    }
    assert_eq!(open_descriptors(), before);
}
