//! Reads and writes what the kernel passes beside a packet: its peer's address, and control messages.
//!
//! ```text
//! length usize | level i32 | type i32 | data | padding to a usize
//! ```

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use libc::c_int;

const WORD: usize = size_of::<usize>();
const HEAD: usize = WORD + 8;
/// Enough for a segment size and an IPv6 address.
pub const CONTROL_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Control {
    /// The size of each packet but the last, if there are several.
    pub segment: Option<usize>,
    /// This machine's address.
    pub local: Option<IpAddr>,
}

impl Control {
    pub fn read(mut bytes: &[u8]) -> Self {
        let mut control = Self::default();
        while let Some(len) = array(bytes, 0).map(usize::from_ne_bytes)
            && let Some(data) = bytes.get(HEAD..len)
        {
            let number = |at| array(bytes, at).map_or(0, c_int::from_ne_bytes);
            match (number(WORD), number(WORD + 4)) {
                (libc::SOL_UDP, libc::UDP_GRO) => {
                    control.segment = array(data, 0).map(|it| u32::from_ne_bytes(it) as usize).filter(|&it| it > 0);
                }
                (libc::IPPROTO_IP, libc::IP_PKTINFO) => control.local = array::<4>(data, 4).map(IpAddr::from),
                (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => control.local = array::<16>(data, 0).map(IpAddr::from),
                _ => {}
            }
            bytes = bytes.get(len.next_multiple_of(WORD)..).unwrap_or_default();
        }
        control
    }

    /// Gives the bytes for a send, and how many of them are used.
    pub fn write(self) -> ([u8; CONTROL_BYTES], usize) {
        let (mut out, mut end) = ([0; CONTROL_BYTES], 0);
        let mut put = |level: c_int, kind: c_int, size: usize, at: usize, value: &[u8]| {
            out[end..][..WORD].copy_from_slice(&(HEAD + size).to_ne_bytes());
            out[end + WORD..][..8].copy_from_slice([level, kind].map(c_int::to_ne_bytes).as_flattened());
            out[end + HEAD + at..][..value.len()].copy_from_slice(value);
            end += (HEAD + size).next_multiple_of(WORD);
        };
        if let Some(segment) = self.segment {
            put(libc::SOL_UDP, libc::UDP_SEGMENT, 2, 0, &(segment as u16).to_ne_bytes());
        }
        match self.local {
            Some(IpAddr::V4(ip)) => put(libc::IPPROTO_IP, libc::IP_PKTINFO, 12, 4, &ip.octets()),
            Some(IpAddr::V6(ip)) => put(libc::IPPROTO_IPV6, libc::IPV6_PKTINFO, 20, 0, &ip.octets()),
            None => {}
        }
        (out, end)
    }
}

/// Reads a `sockaddr_in` or a `sockaddr_in6`.
pub fn read_address(bytes: &[u8]) -> Option<SocketAddr> {
    let port = u16::from_be_bytes(array(bytes, 2)?);
    match u16::from_ne_bytes(array(bytes, 0)?).into() {
        libc::AF_INET => Some((array::<4>(bytes, 4)?, port).into()),
        libc::AF_INET6 => {
            Some(SocketAddrV6::new(array(bytes, 8)?.into(), port, 0, u32::from_ne_bytes(array(bytes, 24)?)).into())
        }
        _ => None,
    }
}

fn array<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_local_address_reads_back_unless_it_is_cut(
            local in any::<IpAddr>(),
            segment in proptest::option::of(1..1500usize),
            cut in 5..40usize,
        ) {
            let (bytes, len) = Control { segment, local: Some(local) }.write();
            prop_assert_eq!(Control::read(&bytes[..len]).local, Some(local));
            prop_assert_eq!(Control::read(&bytes[..len.saturating_sub(cut)]).local, None);
        }
    }
}
