use std::io::IoSlice;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use super::connection::Connection;
use super::ring::*;
use crate::{Time, sys};

fn pair() -> (Rings, Rings) {
    let (dialler, file) = Rings::create().unwrap();
    (dialler, Rings::join(file.as_fd()).unwrap())
}

fn write(rings: &mut Rings, bytes: &[u8]) -> Moved {
    let (front, back) = bytes.split_at(bytes.len() / 3);
    rings.write(&[IoSlice::new(front), IoSlice::new(&[]), IoSlice::new(back)]).unwrap()
}

#[test]
fn bytes_arrive_in_order_and_no_sleeper_is_forgotten() {
    let mut random = fastrand::Rng::with_seed(2);
    let source: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(8 << 20).collect();
    for largest in [100, 3000, 300_000] {
        let (mut writer, mut reader) = pair();
        let (mut sent, mut received) = (0, Vec::<u8>::new());
        let (mut writer_sleeps, mut reader_sleeps) = (false, false);
        while received.len() < source.len() {
            assert!(!(reader_sleeps && (writer_sleeps || sent == source.len())), "a lost wake-up");
            if random.bool() && !writer_sleeps {
                let len = random.usize(1..largest).min(source.len() - sent);
                let moved = write(&mut writer, &source[sent..sent + len]);
                sent += moved.bytes;
                reader_sleeps &= !moved.wake_peer;
                writer_sleeps = moved.bytes < len && writer.arm(true);
            } else if !reader_sleeps {
                let mut into = vec![0; random.usize(1..largest)];
                let moved = reader.read(&mut into).unwrap();
                received.extend(&into[..moved.bytes]);
                writer_sleeps &= !moved.wake_peer;
                reader_sleeps = reader.arm(false);
            }
        }
        assert!(received == source);
    }
}

#[test]
fn payload_that_looks_like_a_later_header_is_not_read_again() {
    let (mut writer, mut reader) = pair();
    let mut payload = [0; 64];
    payload[56..].copy_from_slice(&header(CAPACITY + LINE, 5).to_ne_bytes());
    write(&mut writer, &payload);
    let mut into = [0; 64];
    assert_eq!(reader.read(&mut into).unwrap().bytes, 64);
    while writer.written < 2 * CAPACITY {
        write(&mut writer, b"x");
        assert_eq!(reader.read(&mut into).unwrap().bytes, 1);
    }
}

#[test]
fn a_reader_that_keeps_up_leaves_most_of_the_ring_untouched() {
    let (mut writer, mut reader) = pair();
    for _ in 0..10_000 {
        write(&mut writer, &[1; 44]);
        assert_eq!(reader.read(&mut [0; 64]).unwrap().bytes, 44);
        assert!(writer.written % CAPACITY <= WARM);
    }
}

#[test]
fn a_peer_that_will_not_say_when_it_closes_is_trusted_only_briefly() {
    let ((rings, file), (socket, theirs)) = (Rings::create().unwrap(), UnixStream::pair().unwrap());
    let peer = sys::credentials(socket.as_fd()).unwrap();
    let mut connection = Connection::new(socket.into(), Some(rings), peer);
    let at = |micros: u64| Time::ZERO.plus_nanos(1000 * micros);
    connection.on_received(at(1000));
    drop(theirs);
    // The listener has left its word alone, as release 0.1.0 does.
    assert!(connection.is_alive(at(1024)) && !connection.is_alive(at(1025)));

    let listener = Rings::join(file.as_fd()).unwrap();
    assert!(connection.is_alive(at(1499)) && !connection.is_alive(at(1500)));
    listener.close();
    assert!(!connection.is_alive(at(1000)));
}
