//! Memory that peers may be writing cannot even be read.

fn read_a_writable_exposure(exposed: caloris::ExposedMut<Vec<u8>>) -> u8 {
    exposed[0]
}

fn main() {}
