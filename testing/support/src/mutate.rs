//! Seeded mutations of valid input, which stand in for the fuzzer in every test run.

/// With `CALORIS_FUZZ_CORPUS` set, the samples also go there, to start the fuzzer from.
pub fn run(name: &str, target: fn(&[u8]), samples: &[Vec<u8>], rounds: u64) {
    if let Some(corpus) = std::env::var_os("CALORIS_FUZZ_CORPUS") {
        let folder = std::path::Path::new(&corpus).join(name);
        std::fs::create_dir_all(&folder).unwrap();
        for (number, sample) in samples.iter().enumerate() {
            std::fs::write(folder.join(format!("sample-{number}")), sample).unwrap();
        }
    }
    for seed in 0..rounds {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut data = random.choice(samples).unwrap().clone();
        for _ in 0..random.u8(..5) {
            let (at, other) = (random.usize(..=data.len()), random.choice(samples).unwrap());
            let (end, from) =
                (data.len().min(at + random.usize(1..9)), random.usize(..other.len()));
            match random.u8(..5) {
                0 => data[at..end].fill([0, 0xff, 0x7f][random.usize(..3)]),
                1 => data[at..end].iter_mut().take(1).for_each(|byte| *byte ^= 1 << random.u8(..8)),
                2 => random.fill(&mut data[at..end]),
                3 => drop(data.drain(at..end)),
                _ => drop(
                    data.splice(at..at, other[from..].iter().copied().take(random.usize(..64))),
                ),
            }
        }
        let outcome = std::panic::catch_unwind(|| target(&data));
        assert!(outcome.is_ok(), "{name} fails on \"{}\"", data.escape_ascii());
    }
}
