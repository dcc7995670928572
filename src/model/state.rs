//! The state of a thread, as records and cells have it.

use super::ObjectId;
use serde::{Deserialize, Serialize};

/// What a thread is doing: running, waiting for a CPU, or waiting for an object. It is one number,
/// as on the wire, because it is hashed for every sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct State(u32);

impl State {
    pub const RUNNING: State = State(0);
    pub const QUEUED: State = State(1);
    /// The number of the state of waiting for object 0.
    const FIRST_OBJECT: u32 = 2;

    pub fn waiting_for(object: ObjectId) -> State {
        State(object.0 + State::FIRST_OBJECT)
    }

    pub fn object(self) -> Option<ObjectId> {
        self.0.checked_sub(State::FIRST_OBJECT).map(ObjectId)
    }
}
