//! Checks the structure of the source: which module may import which, and how far a type's methods are spread.
//!
//! `docs/architecture.md` gives the reasons for these rules.

mod circles;
mod impls;
mod layers;
mod modules;
