//! Random sequences of operations, checked against a model made of plain vectors.

use caloris_bulk::{Budgets, Buffer, ErrorKind, Exposed, ExposedMut, RemoteBulk};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::backends::Backend;
use crate::world::{World, extent, noise};

on_every_backend!(any_sequence_of_operations_matches_the_model);

const CACHE_ENTRIES: usize = 3;

#[derive(Clone, Debug)]
enum Step {
    Allocate { len: usize, is_adopted: bool },
    Fill(Index, u64),
    Expose(Index, Rights),
    TakeBack(Index),
    Free(Index),
    Evict,
    Pull(Index, Index, Index),
    Push(Index, Index, Index, u64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Rights {
    Read,
    Write,
}

enum Real {
    Idle(Buffer),
    Readable(Exposed<Buffer>),
    Writable(ExposedMut<Buffer>),
}

struct Object {
    real: Real,
    bytes: Vec<u8>,
    /// Which of the descriptors names its exposure.
    descriptor: Option<usize>,
}

/// A descriptor outlives its exposure. A small read-only one holds a copy of the bytes.
struct Descriptor {
    remote: RemoteBulk,
    rights: Rights,
    copy: Option<Vec<u8>>,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let (index, len) =
        (any::<Index>, prop_oneof![0..100usize, 4000..4200usize, 30_000..70_000usize]);
    let step = prop_oneof![
        3 => (len, any::<bool>()).prop_map(|(len, is_adopted)| Step::Allocate { len, is_adopted }),
        3 => (index(), any::<u64>()).prop_map(|(which, seed)| Step::Fill(which, seed)),
        4 => (index(), prop_oneof![Just(Rights::Read), Just(Rights::Write)]).prop_map(|(which, rights)| Step::Expose(which, rights)),
        1 => index().prop_map(Step::TakeBack),
        2 => index().prop_map(Step::Free),
        1 => Just(Step::Evict),
        4 => (index(), index(), index()).prop_map(|(which, start, len)| Step::Pull(which, start, len)),
        4 => (index(), index(), index(), any::<u64>()).prop_map(|(which, start, len, seed)| Step::Push(which, start, len, seed)),
    ];
    prop::collection::vec(step, 1..80)
}

impl Object {
    fn into_buffer(self) -> (Buffer, Vec<u8>) {
        let buffer = match self.real {
            Real::Idle(buffer) => buffer,
            Real::Readable(exposed) => exposed.take_back(),
            Real::Writable(exposed) => exposed.take_back().unwrap(),
        };
        assert!(*buffer == self.bytes);
        (buffer, self.bytes)
    }

    fn idle((buffer, bytes): (Buffer, Vec<u8>)) -> Self {
        Self { real: Real::Idle(buffer), bytes, descriptor: None }
    }
}

struct Model<'a> {
    world: &'a mut World,
    objects: Vec<Object>,
    descriptors: Vec<Descriptor>,
}

impl Model<'_> {
    fn take(&mut self, which: Index) -> Option<Object> {
        (!self.objects.is_empty())
            .then(|| self.objects.swap_remove(which.index(self.objects.len())))
    }

    fn apply(&mut self, step: Step) -> Option<()> {
        let bulk = self.world.owner.bulk.clone();
        let object = match step {
            Step::Allocate { len, is_adopted: true } => {
                Object::idle((vec![0; len].into(), vec![0; len]))
            }
            Step::Allocate { len, .. } => Object::idle((bulk.buffer(len).unwrap(), vec![0; len])),
            Step::Fill(which, seed) => {
                let (mut buffer, _) = self.take(which)?.into_buffer();
                let bytes = noise(buffer.len(), seed);
                buffer.copy_from_slice(&bytes);
                Object::idle((buffer, bytes))
            }
            Step::Expose(which, rights) => {
                let (buffer, bytes) = self.take(which)?.into_buffer();
                let (remote, real) = match rights {
                    Rights::Read => bulk
                        .expose(buffer)
                        .map(|exposed| (exposed.remote(), Real::Readable(exposed))),
                    Rights::Write => bulk
                        .expose_mut(buffer)
                        .map(|exposed| (exposed.remote(), Real::Writable(exposed))),
                }
                .unwrap();
                let copy = (rights == Rights::Read && bytes.len() <= 4096).then(|| bytes.clone());
                self.descriptors.push(Descriptor { remote, rights, copy });
                Object { real, bytes, descriptor: Some(self.descriptors.len() - 1) }
            }
            Step::TakeBack(which) => Object::idle(self.take(which)?.into_buffer()),
            Step::Free(which) => return self.take(which).map(drop),
            Step::Evict => {
                bulk.evict_idle();
                return Some(());
            }
            Step::Pull(which, start, len) => return self.transfer(which, start, len, None),
            Step::Push(which, start, len, seed) => {
                return self.transfer(which, start, len, Some(seed));
            }
        };
        self.objects.push(object);
        Some(())
    }

    fn transfer(
        &mut self,
        which: Index,
        start: Index,
        len: Index,
        push: Option<u64>,
    ) -> Option<()> {
        // Recent descriptors are likelier to be live.
        let number = self.descriptors.len().checked_sub(1 + which.index(4))?;
        let Descriptor { remote, rights, copy } = &self.descriptors[number];
        let start = start.index(Some(remote.len() as usize).filter(|len| *len > 0)?);
        let range = start..start + 1 + len.index(remote.len() as usize - start);
        let extent = extent(0, start as u64, Some(range.len() as u64));
        let live = self
            .objects
            .iter_mut()
            .find(|object| object.descriptor == Some(number))
            .map(|object| &mut object.bytes);
        let mut local = self.world.holder.bulk.buffer(range.len()).unwrap();
        let (result, expected) = match (push, live) {
            (None, live) => {
                let source = live.as_deref().or(copy.as_ref()).ok_or(ErrorKind::Revoked);
                (self.world.pull(remote, local, extent), source.map(|bytes| bytes[range].to_vec()))
            }
            (Some(seed), live) => {
                let bytes = noise(range.len(), seed);
                local.copy_from_slice(&bytes);
                let target = if *rights == Rights::Read {
                    Err(ErrorKind::Denied)
                } else {
                    live.ok_or(ErrorKind::Revoked)
                };
                (
                    self.world.push(remote, local, extent),
                    target.map(|target| target[range].copy_from_slice(&bytes)).map(|()| bytes),
                )
            }
        };
        assert!(
            result.map(|buffer| buffer.to_vec()).map_err(|error| error.error().kind()) == expected
        );
        Some(())
    }
}

fn any_sequence_of_operations_matches_the_model(backend: Backend) {
    let (mut settings, mut budgets) = (backend.settings(), Budgets::default());
    settings.pin = true;
    (budgets.cache_entries, budgets.recycled_bytes) = (CACHE_ENTRIES, 100_000);
    let world = std::cell::RefCell::new(World::with(settings, budgets, backend));
    let config = Config {
        cases: 60,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&steps(), |steps| {
        let mut model =
            Model { world: &mut world.borrow_mut(), objects: Vec::new(), descriptors: Vec::new() };
        for step in steps {
            model.apply(step);
            assert!(model.world.owner.bulk.cache_statistics().entries <= CACHE_ENTRIES);
        }
        model.objects.into_iter().for_each(|object| drop(object.into_buffer()));
        model.world.until(|world| {
            world.owner.bulk.evict_idle();
            (
                world.owner.bulk.cache_statistics().pinned_bytes,
                world.owner.endpoint.domain().exposed_spans(),
            ) == (0, 0)
        });
        Ok(())
    });
    outcome.unwrap();
}
