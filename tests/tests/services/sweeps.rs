//! Sweeps remove ended flows while new ones take the same ports.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use overlay_common::abi::TABLES_VERSION;
use overlay_common::sweep::{PROGRAM, RENEWAL_PERIOD};
use overlay_tests::checks::PATIENCE;
use overlay_tests::checks::services::{ECHO_PORT, FlowMaps, QUIET_PORT, Site, TIMEOUT};
use overlay_tests::{Connection, Datapath, Host, Protocol, ProxyMode, wait_until};
use socket2::{Domain, Socket, Type};

/// A removal in this time, between a question and its answer, would misdirect the answer.
const DELAY: Duration = Duration::from_millis(50);
const UDP_QUESTIONS: usize = 120_000;
const TCP_QUESTIONS: usize = 30_000;

/// Asks from random ports, with `at_once` questions open, and answers each after [`DELAY`].
fn converse<Question>(
    client: &Host,
    (questions, at_once): (usize, usize),
    ask: impl Fn(SocketAddr) -> io::Result<Question>,
    mut answer: impl FnMut(Question) -> io::Result<()>,
) -> io::Result<()> {
    let (mut open, mut asked, mut seed) = (VecDeque::new(), 0, 1_u64);
    while asked < questions || !open.is_empty() {
        if asked < questions && open.len() < at_once {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            match ask(client.at(2_000 + ((seed >> 33) % 30_000) as u16)) {
                Ok(question) => open.push_back((Instant::now() + DELAY, question)),
                // An open question has that port.
                Err(error) if error.kind() == ErrorKind::AddrInUse => continue,
                Err(error) => return Err(error),
            }
            asked += 1;
        } else if let Some((due, question)) = open.pop_front() {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            answer(question)?;
        }
    }
    Ok(())
}

/// Returns how many answers did not come from the Service's address.
fn ask_over_udp(client: &Host, server: &UdpSocket, service: SocketAddr) -> io::Result<usize> {
    server.set_read_timeout(Some(TIMEOUT))?;
    let ask = |source| {
        let socket = UdpSocket::bind(source)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.send_to(b"?", service)?;
        Ok((socket, server.recv_from(&mut [0])?.1))
    };
    let mut wrong = 0;
    converse(client, (UDP_QUESTIONS, 300), ask, |(socket, asker)| {
        server.send_to(b"!", asker)?;
        wrong += usize::from(socket.recv_from(&mut [0])?.1 != service);
        Ok(())
    })?;
    Ok(wrong)
}

/// Fails at the first connection that hangs.
fn ask_over_tcp(client: &Host, server: &TcpListener, service: SocketAddr) -> io::Result<()> {
    let ask = |source: SocketAddr| {
        let socket = Socket::new(Domain::for_address(source), Type::STREAM, None)?;
        socket.bind(&source.into())?;
        // Closing with a reset frees the port at once.
        socket.set_linger(Some(Duration::ZERO))?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.connect_timeout(&service.into(), TIMEOUT)?;
        Ok((socket, server.accept()?.0))
    };
    socket2::SockRef::from(server).set_read_timeout(Some(TIMEOUT))?;
    converse(
        client,
        (TCP_QUESTIONS, 100),
        ask,
        |(mut socket, mut far)| {
            far.write_all(b"!")?;
            socket.read_exact(&mut [0])?;
            drop(socket);
            Ok(())
        },
    )
}

#[test]
fn s1_every_answer_comes_from_the_service_while_sweeps_remove_ended_flows() {
    let mut site = Site::start(Datapath::Tc, ProxyMode::Nftables);
    let [service, _] = site
        .expose_backends(QUIET_PORT)
        .map(|it| it.cluster_address);
    let mut maps = FlowMaps::open(&site.near);
    for timeout in ["udp_timeout", "udp_timeout_stream", "tcp_timeout_close"] {
        let key = format!("netfilter/nf_conntrack_{timeout}");
        site.near.set_net_sysctl(&key, "5");
    }
    let (client, backend): (&Host, _) = (&site.client, site.remote.pod.at(QUIET_PORT));
    let (udp, tcp) =
        (site.remote.pod).run(|| (UdpSocket::bind(backend), TcpListener::bind(backend)));
    let (udp, tcp) = (udp.unwrap(), tcp.unwrap());
    let ended = Connection::open(Protocol::Udp, client, service).unwrap();
    ended.socket.send(b"?").unwrap();
    udp.set_read_timeout(Some(TIMEOUT)).unwrap();
    udp.recv(&mut [0]).unwrap();
    assert!(maps.holds(&ended, backend));

    let (wrong_answers, connections) = thread::scope(|scope| {
        let udp = scope.spawn(|| client.run(|| ask_over_udp(client, &udp, service)));
        let tcp = scope.spawn(|| client.run(|| ask_over_tcp(client, &tcp, service)));
        while !(udp.is_finished() && tcp.is_finished()) {
            maps.sweep();
        }
        (udp.join().unwrap().unwrap(), tcp.join().unwrap())
    });
    assert!(
        wrong_answers == 0 && connections.is_ok(),
        "{wrong_answers} of {UDP_QUESTIONS} answers came from the backend; TCP: {connections:?}"
    );
    assert!(!maps.holds(&ended, backend), "the sweeps removed nothing");
    // The map steered the answers: the pod was not simply kept on the kernel path.
    let status = site.near.status();
    assert!(status.packets("translated") >= UDP_QUESTIONS as u64);
    assert_eq!(status.packets("flow_map_full"), 0);
}

#[test]
fn a_busy_direct_flow_on_the_ports_of_an_ended_service_flow_returns_to_the_fast_path() {
    let mut site = Site::start(Datapath::Tc, ProxyMode::Iptables);
    let [service, _] = site.expose_backends(ECHO_PORT);
    let mut maps = FlowMaps::open(&site.near);
    let backend = site.remote.pod.at(ECHO_PORT);
    let open = |to| Connection::open_with(Protocol::Udp, &site.client, 5000, to, TIMEOUT).unwrap();
    let ended = open(service.cluster_address);
    ended.echo(10).unwrap();
    assert!(maps.holds(&ended, backend));
    drop(ended);
    site.near.sh("conntrack -D -p udp --sport 5000");

    let direct = open(backend);
    direct.echo(10).unwrap();
    // A packet that is in the stack during a sweep records the flow again, so one may not do.
    wait_until("the entry to go", 2 * PATIENCE, || {
        maps.ask_for_sweep();
        direct.echo(10).unwrap();
        !maps.holds(&direct, backend)
    });
    wait_until("the fast path", PATIENCE, || site.is_fast(&direct));
}

/// After a rollback, the sweep's program is still pinned beside programs that renew unguarded.
#[test]
fn nothing_is_removed_while_the_sweep_program_is_of_another_load() {
    let mut site = Site::start(Datapath::Tc, ProxyMode::Iptables);
    let [service, _] = site.expose_backends(ECHO_PORT);
    let mut maps = FlowMaps::open(&site.near);
    let pin = format!("/sys/fs/bpf/overlay/tables-v{TABLES_VERSION}/{PROGRAM}");
    (site.near).sh(&format!(
        "bpftool prog pin pinned {pin} /sys/fs/bpf/earlier"
    ));
    site.agents[0].restart();
    site.near.sh(&format!("mv /sys/fs/bpf/earlier {pin}"));

    let backend = site.remote.pod.at(ECHO_PORT);
    let ended = Connection::open(Protocol::Udp, &site.client, service.cluster_address).unwrap();
    ended.echo(10).unwrap();
    site.near.sh("conntrack -F");
    thread::sleep(Duration::from_nanos(RENEWAL_PERIOD));
    maps.sweep();
    assert!(maps.holds(&ended, backend));
    assert!(site.agents[0].log().contains("ended flows stay"));

    site.agents[0].restart();
    maps.sweep();
    assert!(!maps.holds(&ended, backend));
}
