//! As much HTTP as a probe or a scraper needs: one GET or HEAD on each connection.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

const MOST_CONNECTIONS: usize = 64;
const MOST_HEADERS: usize = 64;
const REQUEST_BYTES: usize = 8 << 10;
const REQUEST_TIME: Duration = Duration::from_secs(5);
const CONNECTION_TIME: Duration = Duration::from_secs(30);

pub struct Response {
    status: &'static str,
    content_type: &'static str,
    body: String,
}

impl Response {
    pub fn ok(content_type: &'static str, body: String) -> Self {
        Self { status: "200 OK", content_type, body }
    }

    pub fn text(status: &'static str, line: &str) -> Self {
        Self { status, content_type: "text/plain; charset=utf-8", body: format!("{line}\n") }
    }
}

/// `route` gets the path, without its query.
pub async fn serve<Answer: Future<Output = Response> + Send + 'static>(
    listener: TcpListener,
    route: impl Fn(String) -> Answer + Clone + Send + 'static,
) {
    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Most likely out of descriptors, which trying again at once would not mend.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        // The oldest makes room, so that idle connections cannot keep a health probe out.
        open.retain(|task| !task.is_finished());
        if open.len() >= MOST_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        open.push_back(tokio::spawn(timeout(CONNECTION_TIME, converse(stream, route.clone()))));
    }
}

async fn converse<Answer: Future<Output = Response>>(
    mut stream: TcpStream,
    route: impl FnOnce(String) -> Answer,
) -> io::Result<()> {
    let late = |_| Err(Response::text("408 Request Timeout", "no whole request came in time"));
    let request = timeout(REQUEST_TIME, read_request(&mut stream)).await.unwrap_or_else(late);
    let wants_body = !request.as_ref().is_ok_and(|(method, _)| method == "HEAD");
    let Response { status, content_type, body } = match request {
        Ok((method, path)) if method == "GET" || method == "HEAD" => route(path).await,
        Ok(_) => Response::text("405 Method Not Allowed", "use GET"),
        Err(refusal) => refusal,
    };
    let message = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\n\
         Allow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if wants_body { &body } else { "" }
    );
    stream.write_all(message.as_bytes()).await?;
    stream.shutdown().await?;
    // Closing with bytes unread would reset the connection, and the answer could be lost.
    let mut unread = stream.take(8 * REQUEST_BYTES as u64);
    tokio::io::copy(&mut unread, &mut tokio::io::sink()).await.map(drop)
}

/// The method and the path.
async fn read_request(stream: &mut TcpStream) -> Result<(String, String), Response> {
    let malformed = || Response::text("400 Bad Request", "this port speaks plain HTTP/1");
    let (mut buffer, mut filled) = (vec![0; REQUEST_BYTES], 0);
    while filled < buffer.len() {
        match stream.read(&mut buffer[filled..]).await {
            Ok(0) | Err(_) => return Err(malformed()),
            Ok(length) => filled += length,
        }
        let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match (request.parse(&buffer[..filled]), request.method.zip(request.path)) {
            (Ok(httparse::Status::Complete(_)), Some((method, target))) => {
                let path = target.split_once('?').map_or(target, |(path, _)| path);
                return Ok((method.to_owned(), path.to_owned()));
            }
            (Err(httparse::Error::TooManyHeaders), _) => break,
            (Err(_), _) => return Err(malformed()),
            (Ok(_), _) => {}
        }
    }
    Err(Response::text("431 Request Header Fields Too Large", "send fewer or shorter headers"))
}
