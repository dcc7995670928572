//! A profile of a run from some moment on.

use crate::model::Micros;
use crate::model::record::Record;
use crate::profile::Profile;
use crate::recording::{Excerpt, Tables};

pub struct Stretch {
    pub start: Micros,
    /// Where the profile's clock stood then.
    lead: Micros,
    excerpt: Excerpt,
    profile: Profile,
}

impl Stretch {
    /// Begins to fill an empty profile, whose clock starts at `lead`.
    pub fn begin(now: Micros, lead: Micros, tables: &Tables, profile: Profile) -> Stretch {
        let mut stretch = Stretch {
            start: now,
            lead,
            excerpt: Excerpt::new(tables.run.clone()),
            profile,
        };
        stretch.resume(now, tables);
        stretch
    }

    /// Goes on with a run that begins now.
    pub fn resume(&mut self, now: Micros, tables: &Tables) {
        let gap = self.lead + (now - self.start) - self.profile.end_of_run();
        self.excerpt.resume(tables, gap);
        self.apply();
    }

    pub fn add(&mut self, record: &Record, tables: &Tables) {
        self.excerpt.add(record, tables);
        self.apply();
    }

    fn apply(&mut self) {
        for record in self.excerpt.take() {
            let applied = self.profile.apply(record);
            applied.expect("an excerpt stands alone");
        }
    }

    pub fn profile(&mut self) -> &Profile {
        self.profile.settle();
        &self.profile
    }
}
