//! Three ways to walk a fabric from one address.

use std::collections::BTreeMap;
use std::sync::{Mutex, mpsc};

use anyhow::Result;
use caloris::{Engine, ErrorKind};

use crate::fabric::NEIGHBOURS;

pub const THREADS: usize = 16;
const WINDOW: usize = 512;

/// Each address that has come up, and its neighbours if it has answered.
pub struct Map(pub BTreeMap<String, Option<Vec<String>>>);

type Answer = caloris::Result<Vec<String>>;

impl Map {
    fn starting_at(address: &str) -> Self {
        Self(BTreeMap::from([(address.into(), None)]))
    }

    /// Notes an answer, and returns the addresses that are new.
    fn note(&mut self, address: String, answer: Answer) -> Result<Vec<String>> {
        let neighbours = match answer {
            Err(error) if error.kind() == ErrorKind::TimedOut => return Ok(Vec::new()),
            answer => answer?,
        };
        let new: Vec<_> = neighbours
            .iter()
            .filter(|neighbour| !self.0.contains_key(*neighbour))
            .cloned()
            .collect();
        self.0.extend(
            new.iter().map(|address| (address.clone(), None)).chain([(address, Some(neighbours))]),
        );
        Ok(new)
    }
}

fn ask(engine: &Engine, address: &str) -> Answer {
    engine.peer(address)?.call(NEIGHBOURS, &()).wait()
}

/// One call at a time, so each dead node costs a whole timeout.
pub fn serial(engine: &Engine, start: &str) -> Result<Map> {
    let (mut map, mut pending) = (Map::starting_at(start), vec![start.to_owned()]);
    while let Some(address) = pending.pop() {
        let answer = ask(engine, &address);
        pending.extend(map.note(address, answer)?);
    }
    Ok(map)
}

/// One call at a time on each of many threads.
pub fn threads(engine: &Engine, start: &str) -> Result<Map> {
    let (to_ask, questions) = mpsc::channel::<String>();
    let (questions, (answered, answers)) = (&Mutex::new(questions), mpsc::channel());
    std::thread::scope(move |scope| {
        for answered in vec![answered; THREADS] {
            scope.spawn(move || {
                let addresses = std::iter::from_fn(|| questions.lock().ok()?.recv().ok());
                addresses
                    .map(|address| (ask(engine, &address), address))
                    .try_for_each(|answer| answered.send(answer))
            });
        }
        let (mut map, mut asked) = (Map::starting_at(start), 0);
        to_ask.send(start.into())?;
        while asked < map.0.len() {
            let (answer, address) = answers.recv()?;
            map.note(address, answer)?.into_iter().try_for_each(|new| to_ask.send(new))?;
            asked += 1;
        }
        Ok(map)
    })
}

/// Many calls in flight from one thread, each with its own deadline.
pub fn pipelined(engine: &Engine, start: &str) -> Result<Map> {
    let (mut map, mut calls) = (Map::starting_at(start), engine.call_set(WINDOW));
    calls.push(start.to_owned(), engine.peer(start)?.call(NEIGHBOURS, &()));
    while let Some((address, answer)) = calls.wait_next()? {
        for new in map.note(address, answer)? {
            let peer = engine.peer(&new)?;
            calls.push(new, peer.call(NEIGHBOURS, &()));
        }
    }
    Ok(map)
}
