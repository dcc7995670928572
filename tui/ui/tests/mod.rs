//! The views as text, after keys and clicks. To accept a changed screen, run
//! `INSTA_UPDATE=always cargo test --bin rtop`.

mod desk;
mod scene;

use super::keys::Action;
use super::picker::Picker;
use super::processes::ListedProcess;
use super::state::{Connection, View};
use crossterm::event::{MouseButton, MouseEventKind};
use desk::{DEFAULT_SIZE, Desk, drawn, key, text};
use insta::assert_snapshot;
use ratatui::buffer::Cell;
use ratatui::style::{Color, Modifier};
use rstack_tools::export::Format;
use scene::{BANK, Scene};

/// The keys that lead to each of the tabs.
const TAB_KEYS: [&str; 9] = ["1", "2", "3", "4", "5", "6", "7", "8", "9"];

const DEADLOCKED: Scene = Scene {
    has_deadlock: true,
    ..BANK
};
const LEAKY: Scene = Scene {
    has_heap: true,
    ..BANK
};
const STALLED: Scene = Scene {
    has_stall: true,
    ..BANK
};
const ALL: Scene = Scene {
    has_deadlock: true,
    has_stall: true,
    ..LEAKY
};

#[test]
fn each_view() {
    let screens = [
        ("threads", BANK, "1"),
        ("functions", BANK, "2/transfer\n"),
        ("tree", BANK, "3"),
        ("tree_bottom_up", BANK, "bl"),
        ("flame", BANK, "4/ledger\n"),
        ("flame_zoomed", BANK, "4j\n"),
        ("locks", BANK, "5"),
        ("deadlock", DEADLOCKED, "!"),
        ("heap", LEAKY, "6"),
        ("heap_not_tracked", BANK, "6H"),
        ("counters", BANK, "7"),
        ("source", BANK, "2/transfer\n\n"),
        ("stacks_of_a_lock", BANK, "!"),
        ("time", STALLED, "!"),
        ("time_zoomed", STALLED, "9++++"),
        ("help", BANK, "?"),
        ("export", BANK, "ej"),
    ];
    for (name, scene, letters) in screens {
        assert_snapshot!(name, Desk::new(scene).press(letters));
    }

    assert_snapshot!(
        "wide",
        Desk {
            size: (250, 70),
            ..Desk::new(ALL)
        }
        .press("1")
    );
}

#[test]
fn a_diff_uses_the_same_views() {
    let mut desk = Desk::against(BANK, Some(Scene { held: 2, ..BANK }));
    for view in ["2", "3", "4"] {
        assert_snapshot!(format!("diff_{view}"), desk.press(view));
    }
}

#[test]
fn enter_leads_to_the_source_and_esc_back() {
    // The keys to start with, the line that Enter has to end on, and the metric there.
    let drills = [
        ("1/auditor\n", "write_ledger(void)", "wall"),
        ("5", "write_ledger(void)", "wall"),
        ("6", "spin_us(300)", "inuse-space"),
    ];
    for (start, line, metric) in drills {
        let mut desk = Desk::new(LEAKY);
        let before = desk.press(start);

        let mut steps = 0;
        while desk.state.position.view != View::Source {
            desk.press("\n");
            steps += 1;
            assert!(steps <= 3, "{}", desk.press(""));
        }

        let screen = desk.press("");
        assert!(
            screen
                .lines()
                .any(|row| row.starts_with('>') && row.contains(line)),
            "{screen}"
        );
        assert!(screen.contains(&format!("m:{metric} ")), "{screen}");
        assert_eq!(desk.press(&"\x1b".repeat(steps)), before);
    }
}

#[test]
fn what_is_chosen_holds_across_the_views() {
    let mut desk = Desk::new(BANK);
    assert!(
        desk.press("2").contains("of all 100.00 s of wall")
            && desk.press("").contains("i:1 idle shown")
    );
    assert!(
        desk.press("i").contains("of all 80.00 s of wall") && !desk.press("1").contains("janitor")
    );
    assert!(desk.press("t2").contains("of all 20.00 s of wall"));
    assert!(desk.press("finter\nm").contains("of all 5.00 s of cpu"));

    desk.press("/round\n");
    for view in TAB_KEYS {
        let screen = desk.press(view);
        assert!(
            screen.contains(" m:cpu  t:last 5 s  f:threads ~ inter  i:0 idle hidden  /:round"),
            "{screen}"
        );
    }
}

#[test]
fn a_span_of_time_becomes_the_window_of_every_view() {
    let mut desk = Desk::new(STALLED);
    assert!(desk.press("9++").contains("t:12.60-17.60 s"));
    assert!(desk.press("h").contains("t:11.35-16.35 s"));
    assert!(desk.press("2").contains("of all 25.00 s of wall"));
    assert!(desk.press("--").contains("of all 100.00 s of wall"));

    let during_stall = desk.press("9\n");
    assert!(during_stall.contains("t:15.00-15.20 s"), "{during_stall}");
    assert!(desk.press("\x1b").contains("t:whole run"));
}

#[test]
fn the_mouse_selects_drills_sorts_and_scrolls() {
    let mut desk = Desk::new(BANK);
    assert!(desk.click("janitor").contains("LWP 4316 is sleeping"));
    assert!(
        desk.mouse(MouseEventKind::ScrollUp, (5, 8))
            .contains("LWP 4313 is")
    );

    assert!(desk.click("NAME").contains("Threads by name"));
    assert!(
        desk.click("janitor").contains("LWP 4316 is")
            && desk.click("janitor").contains("Stacks of LWP 4316")
    );
    assert!(
        desk.mouse(MouseEventKind::Down(MouseButton::Right), (0, 0))
            .contains("Threads by name")
    );
    assert!(
        desk.click("4 Flame").contains("Flame graph")
            && desk.click("▏audit ").contains("%  audit\n")
    );

    desk.click("q quit");
    assert_eq!(desk.actions, [Action::Quit]);
}

#[test]
fn the_heap_is_touched_only_after_a_yes() {
    let mut desk = Desk::new(BANK);
    desk.press("HnH\nH\x1b");
    assert_eq!(desk.actions, []);

    desk.press("Hy1ae\n\nd");
    let export = Action::Export(Format::Flamegraph, "rtop.4311.svg".into());
    assert_eq!(
        desk.actions,
        [
            Action::StartHeap,
            Action::Arguments(4311, 4312),
            export,
            Action::Detach
        ]
    );

    desk.state.connection = Connection::Exited;
    assert!(desk.press("H").contains("needs a process") && desk.state.overlay.is_none());
}

#[test]
fn colours_are_the_basic_sixteen_and_nothing_rests_on_them() {
    let colours = |desk: &mut Desk| {
        let cells = desk.buffer().content;
        cells.into_iter().flat_map(|cell| [cell.fg, cell.bg])
    };
    // White or black text on the terminal's own background would vanish on one of the two.
    let vanishes =
        |cell: &Cell| cell.bg == Color::Reset && matches!(cell.fg, Color::White | Color::Black);

    let mut coloured = Desk::new(ALL);
    let mut plain = Desk::new(ALL);
    plain.state.colour = false;

    for view in TAB_KEYS {
        assert_eq!(coloured.press(view), plain.press(view));
        assert!(
            colours(&mut coloured)
                .all(|colour| !matches!(colour, Color::Rgb(..) | Color::Indexed(_)))
        );
        assert!(colours(&mut coloured).any(|colour| colour != Color::Reset));
        assert!(colours(&mut plain).all(|colour| colour == Color::Reset));
        assert!(!coloured.buffer().content.iter().any(vanishes));

        let header_rows = 7;
        let header_cells = header_rows * usize::from(DEFAULT_SIZE.0);
        let below_the_header = plain.buffer().content.split_off(header_cells);
        assert!(
            below_the_header
                .iter()
                .any(|cell| cell.modifier.contains(Modifier::REVERSED)),
            "view {view} has no cursor"
        );
    }
}

#[test]
fn wide_long_and_hostile_names_stay_in_their_columns() {
    let long = format!("计算利息\x1b[2J<{}>", "std::vector<int>, ".repeat(28));
    let mut desk = Desk::new(Scene {
        busy_thread: "利息\x07利息利息利息",
        busy_function: &long,
        ..BANK
    });

    assert_snapshot!("odd_threads", desk.press("w1/利息\n"));
    assert_snapshot!("odd_functions", desk.press("2n"));
    for view in ["1", "2", "3", "4", "7", "8"] {
        assert!(!desk.press(view).contains(['\x1b', '\x07']));
    }
}

#[test]
fn no_key_click_or_size_makes_it_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    // A key that is here several times is pressed more often.
    let letters = "123456789+++-zjjkkhlgG\n\n\n\n\x1b\x1b\t!/nNmMtfisSbwaHye ?(利";
    let letters: Vec<char> = letters.chars().collect();
    let older = Scene {
        held: 2,
        busy_thread: "old",
        busy_function: "gone",
        ..BANK
    };

    for base in [None, Some(older)] {
        let mut desk = Desk::against(ALL, base);
        for _ in 0..1000 {
            give_random_input(&mut desk, &mut random, &letters);
        }

        desk.size = DEFAULT_SIZE;
        assert!(desk.press("\x1b\x1b").ends_with("? help  q quit\n"));
    }
}

/// Resizes the screen, uses the mouse, or most often presses one of the letters.
fn give_random_input(desk: &mut Desk, random: &mut fastrand::Rng, letters: &[char]) {
    match random.u8(..10) {
        0 => {
            let is_tiny = random.bool();
            desk.size = if is_tiny {
                (random.u16(..12), random.u16(..8))
            } else {
                (random.u16(..260), random.u16(..72))
            };
        }
        1 => {
            let kinds = [
                MouseEventKind::Down(MouseButton::Left),
                MouseEventKind::ScrollDown,
            ];
            let kind = kinds[random.usize(..kinds.len())];
            let (width, height) = desk.size;
            desk.mouse(kind, (random.u16(..=width), random.u16(..=height)));
        }
        _ => {
            let letter = letters[random.usize(..letters.len())];
            desk.press(&letter.to_string());
        }
    }
}

#[test]
fn the_picker_searches_and_says_what_cannot_be_attached() {
    let entry = |pid: i32, command: &str, cpu: f64| ListedProcess {
        pid,
        user: if pid == 1 { "root" } else { "bank" }.into(),
        command: command.into(),
        cpu,
        resident: 8 << 20,
        threads: 5,
        refusal: (pid == 1).then(|| "it belongs to another user".into()),
    };
    let mut picker = Picker::default();
    picker.entries = vec![
        entry(1, "/sbin/init", 0.0),
        entry(4311, "/srv/bank --port 80", 1.5),
        entry(4400, "redis-server", 0.2),
    ];
    let mut press = |letters: &str| {
        let chosen = letters
            .chars()
            .filter_map(|letter| picker.press(key(letter).into()))
            .last();
        let screen = text(&drawn((80, 8), |frame| picker.draw(frame, true)));
        (chosen, screen)
    };

    let (chosen, screen) = press("G\n");
    assert_eq!(chosen, None);
    assert_snapshot!("picker", screen);
    assert_eq!(press("/red\n").0, Some(Some(4400)));
    assert_eq!(press("\x1bq").0, Some(None));
}
