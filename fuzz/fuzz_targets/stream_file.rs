//! The summary and the sections of a stream's file. The checksums are left out, since no mutation would get past them.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    corecast::partition::store::files::decode_any(input);
});
