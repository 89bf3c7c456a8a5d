//! Reads, writes and deletes the files that hold streams' older messages.
//!
//! | part | owns |
//! | --- | --- |
//! | `format` | the names and the bytes of the files |
//! | `reader` and `writer` | the blocking calls that read a part of a file, and write a whole one |
//! | `job` | the work that is handed to other threads |
//! | `reads` | the parts that are wanted, and those that are in memory |
//! | `writes` | the file that is being made, and those that are to be deleted |
//! | `copy` | the blocking work that copies files between the nodes of a cluster |
//! | `recover` | what a start, a check and a repair do with the files |

mod copy;
mod format;
mod job;
mod reader;
mod reads;
pub mod recover;
mod writer;
mod writes;

pub use copy::{Chunk, CopyDone, CopyJob, Inventory};
pub use format::{DIR, Sizes, decode_any, parse_name, path_of};
pub use job::{FileDone, FileJob, Source, Task};
pub use reads::{Reads, note_damage};
pub use writer::Written;
pub use writes::Writes;
