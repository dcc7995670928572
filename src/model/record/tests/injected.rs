//! The records that come from hooks in the target.

use super::*;
use crate::model::Id;
use crate::model::heap::Doubt;
use crate::model::misuse::{Change, MisuseKind};

#[test]
fn records_of_the_heap() {
    pin(
        Record::Heap {
            interval: 1,
            from_start: true,
            checked: false,
            strays: StrayChecks::default(),
        },
        r#"{"heap":{"interval":1,"from_start":true,"checked":false}}"#,
    );
    let amounts = Amounts {
        allocated: [3, 4],
        live: [-5, -6],
        mapped: 7,
    };
    pin(
        Record::Blocks {
            at: 10,
            changes: vec![(SITE, amounts)],
        },
        r#"{"b":[10,[[[1,2],[3,4,-5,-6,7]]]]}"#,
    );
    pin(
        Record::Dropped {
            allocations: 1,
            frees: 2,
        },
        r#"{"dropped":[1,2]}"#,
    );
    pin(Record::HeapEnd, r#""heap_end""#);
}

#[test]
fn records_of_leaks_and_misuse() {
    let leak = Leak {
        site: SITE,
        head: None,
        bytes: 3,
        objects: 4,
        doubt: None,
    };
    pin(
        Record::Leaks(vec![leak.clone()]),
        r#"{"leaks":[{"place":[1,2],"head":null,"bytes":3,"objects":4}]}"#,
    );
    pin(
        Leak {
            head: Some(SITE),
            doubt: Some(Doubt::Interior),
            ..leak
        },
        r#"{"place":[1,2],"head":[1,2],"bytes":3,"objects":4,"doubt":"interior"}"#,
    );
    pin(
        [
            Doubt::Disguised,
            Doubt::BelowStackPointer,
            Doubt::Registers,
            Doubt::Unread,
            Doubt::IoUring,
        ],
        r#"["disguised","below-stack-pointer","registers","unread","io-uring"]"#,
    );

    let misuse = Misuse {
        kind: MisuseKind::DoubleFree,
        address: 16,
        size: Some(8),
        allocated: Some(SITE),
        first_free: None,
        free: Some(SITE),
        writer: None,
    };
    pin(
        Record::Misuse(misuse),
        concat!(
            r#"{"misuse":{"kind":"double-free","address":16,"size":8,"allocated":[1,2],"#,
            r#""first_free":null,"free":[1,2]}}"#
        ),
    );
    pin(
        MisuseKind::Mismatch {
            allocated_with: "new".into(),
            freed_with: "free".into(),
        },
        r#"{"mismatch":{"allocated_with":"new","freed_with":"free"}}"#,
    );
}

#[test]
fn records_of_stray_writes() {
    let strays = StrayChecks {
        after_free: true,
        overflow: false,
    };
    pin(
        Record::Heap {
            interval: 1,
            from_start: false,
            checked: true,
            strays,
        },
        concat!(
            r#"{"heap":{"interval":1,"from_start":false,"checked":true,"#,
            r#""strays":{"after_free":true,"overflow":false}}}"#
        ),
    );

    let change = Change {
        offset: 8,
        bytes: vec![0, 255],
    };
    pin(
        MisuseKind::WriteAfterFree(change.clone()),
        r#"{"write-after-free":{"offset":8,"bytes":[0,255]}}"#,
    );
    pin(
        Misuse {
            kind: MisuseKind::Overflow(change),
            address: 16,
            size: Some(8),
            allocated: Some(SITE),
            first_free: None,
            free: None,
            writer: Some(SITE),
        },
        concat!(
            r#"{"kind":{"overflow":{"offset":8,"bytes":[0,255]}},"address":16,"size":8,"#,
            r#""allocated":[1,2],"first_free":null,"free":null,"writer":[1,2]}"#
        ),
    );
}

#[test]
fn records_of_the_check_of_locks() {
    let (held, taken) = (ObjectId::from_index(3), ObjectId::from_index(4));
    pin(Record::LockCheck, r#""lock_check""#);
    pin(Record::LockGap("why".into()), r#"{"lock_gap":"why"}"#);
    pin(
        Record::LockOrder(vec![Edge {
            held,
            taken,
            tid: 7,
            site: SITE,
        }]),
        r#"{"lock_order":[{"held":3,"taken":4,"tid":7,"place":[1,2]}]}"#,
    );

    let counts = Counts {
        acquisitions: 5,
        timed: 4,
        held: 30,
        longest: 20,
    };
    pin(
        Record::LockCounts(vec![(held, counts)]),
        r#"{"lock_counts":[[3,{"taken":5,"timed":4,"held_ns":30,"longest_ns":20}]]}"#,
    );
}
