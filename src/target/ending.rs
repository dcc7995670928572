//! Learning how a process has ended without being its parent or its tracer.
//!
//! `/proc` has the status until the parent collects it. Afterwards only Linux 6.15 and later do.

use super::Process;
use crate::model::ending::Ending;
use crate::sys::exit::StatusKeeper;
use std::sync::Arc;
use std::time::Duration;

/// For how long we wait for a process that is still giving back its memory.
const PATIENCE_MS: u32 = 300;

/// The fields of `stat`, counted from the state, which follows the name.
const STATE: usize = 0;
const WAIT_CHANNEL: usize = 32;
const EXIT_CODE: usize = 49;

pub struct EndingReader {
    process: Arc<Process>,
    keeper: Option<StatusKeeper>,
}

impl EndingReader {
    /// It has to be made while the process lives.
    pub fn new(process: Arc<Process>) -> EndingReader {
        let keeper = StatusKeeper::open(process.pid())
            .inspect_err(|error| log::debug!("the exit status may stay unknown: {error}"))
            .ok();
        EndingReader { process, keeper }
    }

    /// To be called once no thread of the process is alive.
    pub fn read(&self) -> Ending {
        for _ in 0..PATIENCE_MS {
            let pid = self.process.pid();
            let Ok(stat) = self.process.read_thread_file(pid, "../../stat") else {
                break;
            };
            if let Some(ending) = ending_in(&String::from_utf8_lossy(&stat)) {
                return ending;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ending(self.keeper.as_ref().and_then(StatusKeeper::status))
    }
}

/// `None` if the status may yet come.
fn ending_in(stat: &str) -> Option<Ending> {
    let (_, after_name) = stat.rsplit_once(')')?;
    let fields: Vec<&str> = after_name.split_ascii_whitespace().collect();
    let status = fields.get(EXIT_CODE).and_then(|code| code.parse().ok());
    if fields.get(STATE) != Some(&"Z") {
        return None;
    }

    // To a reader who may not know them, both fields are 0.
    let is_told = status != Some(0) || fields.get(WAIT_CHANNEL) != Some(&"0");
    is_told.then_some(Ending(status))
}
