//! Serves an engine's metrics over HTTP, for Prometheus to scrape. It prints the URL.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use caloris::{Config, Engine, Rpc};

const NAP: Rpc<u64, ()> = Rpc::new("nap");

/// Any request gets the metrics. A service that has an HTTP server would add a route to that.
fn answer(mut scraper: TcpStream, engine: &Engine) -> io::Result<()> {
    scraper.set_read_timeout(Some(Duration::from_secs(5)))?;
    scraper.set_write_timeout(Some(Duration::from_secs(5)))?;
    let request = BufReader::new((&scraper).take(16 << 10)).lines();
    request.map_while(Result::ok).find(String::is_empty);
    let text = engine.statistics().to_prometheus();
    let headers =
        format!("Content-Type: text/plain; version=0.0.4\r\nContent-Length: {}", text.len());
    write!(scraper, "HTTP/1.1 200 OK\r\nConnection: close\r\n{headers}\r\n\r\n{text}")
}

fn main() -> io::Result<()> {
    let config = Config::default().progress_thread(true).call_statistics(true);
    let engine = Engine::listen_with("sm", config)?;

    // Something to measure.
    let (threads, _buffers) =
        (engine.thread_pool("naps", 2)?, engine.buffer_pool(&[(4, 1 << 16)])?);
    engine
        .handle_on(&threads, NAP, |request, ms| request.sleep(Duration::from_millis(ms)).wait())?;
    let myself = engine.peer(engine.address().unwrap())?;
    (0..5).try_for_each(|ms| myself.call(NAP, &ms).wait())?;

    let listener = TcpListener::bind(std::env::args().nth(1).unwrap_or("127.0.0.1:9464".into()))?;
    println!("http://{}/metrics", listener.local_addr()?);
    for scraper in listener.incoming() {
        if let Err(why) = scraper.and_then(|scraper| answer(scraper, &engine)) {
            eprintln!("a scrape has failed: {why}");
        }
    }
    Ok(())
}
