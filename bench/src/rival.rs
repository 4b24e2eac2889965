//! The latency and rate workloads on tarpc and tonic.
//!
//! Each side has one thread, as caloris has. Nagle's algorithm is off, and tarpc's server answers
//! without spawning a task.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::task::{Context, Poll};
use std::time::Instant;

use anyhow::Result;
use futures::{StreamExt, future};
use tarpc::server::{BaseChannel, Channel};
use tarpc::tokio_serde::formats::Bincode;
use tokio::net::{TcpListener, TcpStream};
use tonic::codegen::{BoxFuture, Service, http};
use tonic_prost::ProstCodec;

use crate::measure::Samples;
use crate::process::{Helper, pin_to};
use crate::report::{Report, Row};
use crate::run::{IN_FLIGHT, Method, check_echo, rate};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Rival {
    Tarpc,
    Tonic,
}

#[derive(clap::Args)]
pub struct Options {
    framework: Rival,
    #[command(flatten)]
    method: Method,
    #[arg(long, hide = true)]
    serve: bool,
}

pub fn run(options: &Options) -> Result<()> {
    options
        .method
        .cpus
        .map(|cpus| pin_to(if options.serve { cpus.server } else { cpus.client }))
        .transpose()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    if options.method.spin {
        // While a task keeps yielding, the runtime polls its sockets without waiting.
        runtime.spawn(async {
            loop {
                tokio::task::yield_now().await
            }
        });
    }
    if options.serve {
        return runtime.block_on(serve(options.framework));
    }
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let server = Helper::start(arguments.iter().map(String::as_str).chain(["--serve"]))?;
    runtime.block_on(call(options, server.address.parse()?))
}

async fn measure(options: &Options, echo: impl AsyncFn(u64) -> Result<u64>) -> Result<()> {
    let (report, system) = (
        Report::new("tcp", options.method.json, 2),
        format!("{:?}", options.framework).to_lowercase(),
    );
    let (mut samples, started) = (Samples::new(), Instant::now());
    for value in (0..).take_while(|value| *value == 0 || started.elapsed() < options.method.time) {
        let began = Instant::now();
        check_echo(value, echo(value).await?)?;
        samples.add(began.elapsed());
    }
    report.add(Row::new("latency", 8).with("system", &*system).times(&samples))?;
    let calls = rate(options.method.time, IN_FLIGHT, echo).await?;
    report.add(Row::new("rate", 8).with("system", system).figure("calls_per_s", calls))
}

async fn call(options: &Options, server: SocketAddr) -> Result<()> {
    match options.framework {
        Rival::Tarpc => {
            let stream = TcpStream::connect(server).await?;
            stream.set_nodelay(true)?;
            let transport = tarpc::serde_transport::Transport::from((stream, Bincode::default()));
            let tarpc::client::NewClient { client, dispatch } =
                EchoClient::new(Default::default(), transport);
            let workloads = measure(options, async |value| {
                Ok(client.echo(tarpc::context::current(), value).await?)
            });
            tokio::spawn(dispatch);
            workloads.await
        }
        Rival::Tonic => {
            let endpoint = tonic::transport::Endpoint::from_shared(format!("http://{server}"))?;
            let client = tonic::client::Grpc::new(endpoint.tcp_nodelay(true).connect().await?);
            let echo = async |value| {
                let (mut client, path) =
                    (client.clone(), http::uri::PathAndQuery::from_static("/e/e"));
                client.ready().await?;
                Ok(client
                    .unary(tonic::Request::new(value), path, ProstCodec::default())
                    .await?
                    .into_inner())
            };
            measure(options, echo).await
        }
    }
}

async fn serve(framework: Rival) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    println!("{}", listener.local_addr()?);
    let (stream, _) = listener.accept().await?;
    stream.set_nodelay(true)?;
    match framework {
        Rival::Tarpc => {
            let transport = tarpc::serde_transport::Transport::from((stream, Bincode::default()));
            BaseChannel::with_defaults(transport)
                .execute(Echoer.serve())
                .for_each(|reply| reply)
                .await;
        }
        Rival::Tonic => {
            let only = futures::stream::iter([Ok::<_, Infallible>(stream)])
                .chain(futures::stream::pending());
            tonic::transport::Server::builder().serve_with_incoming(Echoer, only).await?;
        }
    }
    Ok(())
}

#[tarpc::service]
trait Echo {
    async fn echo(value: u64) -> u64;
}

#[derive(Clone, Copy)]
struct Echoer;

impl Echo for Echoer {
    async fn echo(self, _: tarpc::context::Context, value: u64) -> u64 {
        value
    }
}

impl tonic::server::UnaryService<u64> for Echoer {
    type Response = u64;
    type Future = future::Ready<Result<tonic::Response<u64>, tonic::Status>>;

    fn call(&mut self, request: tonic::Request<u64>) -> Self::Future {
        future::ok(request.into_inner().into())
    }
}

impl Service<http::Request<tonic::body::Body>> for Echoer {
    type Response = http::Response<tonic::body::Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<tonic::body::Body>) -> Self::Future {
        Box::pin(async {
            Ok(tonic::server::Grpc::new(ProstCodec::default()).unary(Self, request).await)
        })
    }
}
