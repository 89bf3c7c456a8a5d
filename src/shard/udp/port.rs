//! One UDP port with a socket for each shard. The kernel picks a packet's socket by its connection ID.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use libc::{BPF_A, BPF_ABS, BPF_ALU, BPF_B, BPF_JA, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_MOD, BPF_RET, c_int};
use socket2::{Domain, Socket, Type};

use crate::patience::while_busy;
use crate::shard::StartError;
use crate::transport::quic::SOCKET_BYTES;
use crate::transport::quic::server::ResetKey;

const FLAG: &str = "--udp";

#[derive(Clone)]
pub struct UdpPort {
    /// There is a socket for each shard. All stay open until the last shard is done, since closing one would renumber
    /// the rest.
    pub(super) sockets: Arc<[Socket]>,
    pub(super) reset_key: ResetKey,
    /// Whether the kernel knows how to cut one send into packets.
    pub(super) can_segment: bool,
    pub address: SocketAddr,
}

impl UdpPort {
    pub fn bind(address: &str, shards: usize, reset_key: ResetKey) -> Result<Self, StartError> {
        let bind = || {
            let address = address.to_socket_addrs()?.next().ok_or(io::ErrorKind::AddrNotAvailable)?;
            // The first is bound alone, so that a second broker finds the port in use rather than shares it.
            let mut sockets = vec![open(address, false)?];
            let address = sockets[0].local_addr()?.as_socket().unwrap_or(address);
            if shards > 1 {
                sockets[0].set_reuse_port(true)?;
                for _ in 1..shards {
                    sockets.push(open(address, true)?);
                }
                steer(&sockets[0], shards)?;
            }
            let can_segment = set(&sockets[0], libc::SOL_UDP, libc::UDP_SEGMENT, &0).is_ok();
            Ok(Self { sockets: sockets.into(), reset_key, can_segment, address })
        };
        while_busy(|error| error.kind() == io::ErrorKind::AddrInUse, bind).map_err(|cause| match cause.kind() {
            io::ErrorKind::AddrInUse => StartError::PortInUse { address: address.into(), flag: FLAG },
            _ => StartError::Listen { address: address.into(), flag: FLAG, cause },
        })
    }

    pub fn socket_count(&self) -> usize {
        self.sockets.len()
    }
}

fn open(address: SocketAddr, is_shared: bool) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    socket.set_reuse_port(is_shared)?;
    socket.set_recv_buffer_size(SOCKET_BYTES)?;
    socket.set_send_buffer_size(SOCKET_BYTES)?;
    // QUIC finds the path's packet size by itself, and needs what is too large dropped.
    set(&socket, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, &libc::IP_PMTUDISC_PROBE)?;
    // An answer must come from the address that the client chose, of all that the machine has.
    if address.is_ipv4() {
        set(&socket, libc::IPPROTO_IP, libc::IP_PKTINFO, &1)?;
    } else {
        set(&socket, libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, &libc::IPV6_PMTUDISC_PROBE)?;
        set(&socket, libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, &1)?;
    }
    // This may fail, and packets then come one at a time.
    _ = set(&socket, libc::SOL_UDP, libc::UDP_GRO, &1);
    socket.bind(&address.into())?;
    Ok(socket)
}

/// Has each packet go to the socket that the first byte of its connection ID names. A client's first ID is random,
/// which shares new connections out, and all later ones come from the shard that this chose.
fn steer(socket: &Socket, shards: usize) -> io::Result<()> {
    const LONG_HEADER: u32 = 0x80;
    let step = |code: u32, k: u32, jt: u8| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let load = |offset| step(BPF_LD | BPF_B | BPF_ABS, offset, 0);
    let mut program = [
        load(0),
        step(BPF_JMP | BPF_JSET | BPF_K, LONG_HEADER, 2),
        load(1),
        step(BPF_JMP | BPF_JA, 1, 0),
        load(6),
        step(BPF_ALU | BPF_MOD | BPF_K, shards as u32, 0),
        step(BPF_RET | BPF_A, 0, 0),
    ];
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    set(socket, libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, &program)
}

fn set<T>(socket: &Socket, level: c_int, name: c_int, value: &T) -> io::Result<()> {
    let (value, len) = (std::ptr::from_ref(value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the descriptor is open, and the kernel only reads the value, during the call.
    let result = unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, len) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
