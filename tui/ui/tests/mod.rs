//! The views as text, after keys and clicks. `INSTA_UPDATE=always cargo test --bin rtop` takes in a
//! changed screen.

mod scene;

use super::data::summary::Scope;
use super::data::{Query, Source, Worker};
use super::keys::{self, Action};
use super::picker::Picker;
use super::processes::Entry;
use super::state::{Connection, State, View};
use super::views;
use crossterm::event::{KeyCode, KeyModifiers, MouseButton, MouseEvent, MouseEventKind};
use insta::assert_snapshot;
use ratatui::backend::TestBackend;
use ratatui::buffer::Buffer;
use ratatui::style::{Color, Modifier};
use ratatui::{Frame, Terminal};
use rstack_tools::export::{Choices, Format};
use scene::{BANK, Scene};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use unicode_width::UnicodeWidthStr;

const LEAKY: Scene = Scene {
    has_heap: true,
    ..BANK
};
const ALL: Scene = Scene {
    has_deadlock: true,
    ..LEAKY
};

fn drawn((width, height): (u16, u16), draw: impl FnOnce(&mut Frame)) -> Buffer {
    Terminal::new(TestBackend::new(width, height))
        .unwrap()
        .draw(draw)
        .unwrap()
        .buffer
        .clone()
}

fn text(buffer: &Buffer) -> String {
    let row = |cells: &[ratatui::buffer::Cell]| {
        let mut row = String::new();
        // A wide character covers the next cell.
        for (column, cell) in cells.iter().enumerate() {
            row += if row.width() <= column {
                cell.symbol()
            } else {
                ""
            };
        }
        row.trim_end().to_owned() + "\n"
    };
    buffer
        .content
        .chunks(buffer.area.width.max(1).into())
        .map(row)
        .collect()
}

/// Enter is `\n`, Esc `\x1b`, and Tab `\t`.
fn key(letter: char) -> KeyCode {
    match letter {
        '\n' => KeyCode::Enter,
        '\x1b' => KeyCode::Esc,
        '\t' => KeyCode::Tab,
        letter => KeyCode::Char(letter),
    }
}

struct Desk {
    state: State,
    worker: Worker,
    size: (u16, u16),
    actions: Vec<Action>,
}

impl Desk {
    fn new(scene: Scene) -> Desk {
        Desk::against(scene, None)
    }

    fn against(scene: Scene, base: Option<Scene>) -> Desk {
        let source = Source {
            profile: Arc::new(Mutex::new(scene.profile())),
            base: base.map(|base| Arc::new(base.profile())),
            choices: Choices {
                metric: "wall".into(),
                ..Choices::default()
            },
            catalog: Arc::default(),
        };
        let scope = Scope {
            metric: "wall".into(),
            ..Scope::default()
        };
        let (worker, data) = Worker::start(
            source,
            Query {
                scope,
                subject: None,
                is_paused: false,
            },
        )
        .unwrap();
        Desk {
            state: State::new(data, Connection::Attached, true),
            worker,
            size: (80, 24),
            actions: Vec::new(),
        }
    }

    /// Once the figures have come.
    fn buffer(&mut self) -> Buffer {
        self.worker.ask(self.state.query());
        while self.state.is_waiting() {
            // The screen between a key and its figures has to be drawn too.
            drawn(self.size, |frame| views::draw(frame, &self.state));
            self.state.show(
                self.worker
                    .answer(Duration::from_secs(60))
                    .unwrap()
                    .unwrap(),
            );
        }
        drawn(self.size, |frame| views::draw(frame, &self.state))
    }

    fn press(&mut self, letters: &str) -> String {
        for letter in letters.chars() {
            self.buffer();
            self.actions
                .extend(keys::press(key(letter).into(), &mut self.state));
        }
        text(&self.buffer())
    }

    fn mouse(&mut self, kind: MouseEventKind, (column, row): (u16, u16)) -> String {
        self.actions.extend(keys::click(
            MouseEvent {
                kind,
                column,
                row,
                modifiers: KeyModifiers::NONE,
            },
            &mut self.state,
        ));
        self.press("")
    }

    /// On the first place where the screen has this text.
    fn click(&mut self, part: &str) -> String {
        let screen = self.press("");
        let place = screen
            .lines()
            .enumerate()
            .find_map(|(row, line)| Some((line[..line.find(part)?].width() as u16, row as u16)));
        self.mouse(
            MouseEventKind::Down(MouseButton::Left),
            place.unwrap_or_else(|| panic!("no {part} in\n{screen}")),
        )
    }
}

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
        (
            "deadlock",
            Scene {
                has_deadlock: true,
                ..BANK
            },
            "!",
        ),
        ("heap", LEAKY, "6"),
        ("heap_not_tracked", BANK, "6H"),
        ("counters", BANK, "7"),
        ("source", BANK, "2/transfer\n\n"),
        ("stacks_of_a_lock", BANK, "!"),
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
    ["2", "3", "4"]
        .into_iter()
        .for_each(|view| assert_snapshot!(format!("diff_{view}"), desk.press(view)));
}

#[test]
fn enter_leads_to_the_source_and_esc_back() {
    let drills = [
        ("1/auditor\n", "write_ledger(void)", "wall"),
        ("5", "write_ledger(void)", "wall"),
        ("6", "spin_us(300)", "inuse-space"),
    ];
    for (start, line, metric) in drills {
        let mut desk = Desk::new(LEAKY);
        let (before, mut steps) = (desk.press(start), 0);
        while desk.state.place.view != View::Source {
            (_, steps) = (desk.press("\n"), steps + 1);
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
    for view in ["1", "2", "3", "4", "5", "6", "7", "8"] {
        let screen = desk.press(view);
        assert!(
            screen.contains(" m:cpu  t:last 5 s  f:threads ~ inter  i:0 idle hidden  /:round"),
            "{screen}"
        );
    }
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
            && desk.click("audit ").contains("%  audit\n")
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
    let (mut coloured, mut plain) = (Desk::new(ALL), Desk::new(ALL));
    plain.state.colour = false;
    for view in ["1", "2", "3", "4", "5", "6", "7", "8"] {
        assert_eq!(coloured.press(view), plain.press(view));
        let colours = |desk: &mut Desk| {
            desk.buffer()
                .content
                .into_iter()
                .flat_map(|cell| [cell.fg, cell.bg])
        };
        assert!(
            colours(&mut coloured)
                .all(|colour| !matches!(colour, Color::Rgb(..) | Color::Indexed(_)))
        );
        assert!(colours(&mut coloured).any(|colour| colour != Color::Reset));
        assert!(colours(&mut plain).all(|colour| colour == Color::Reset));
        // White or black text on the terminal's own background would vanish on one of the two.
        let vanishes = |cell: &ratatui::buffer::Cell| {
            cell.bg == Color::Reset && matches!(cell.fg, Color::White | Color::Black)
        };
        assert!(!coloured.buffer().content.iter().any(vanishes));
        let below_the_header = plain.buffer().content.split_off(7 * 80);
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
        busy: ["利息\x07利息利息利息", &long],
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
    let (mut random, letters): (_, Vec<char>) = (
        fastrand::Rng::with_seed(1),
        "12345678jjkkhlgG\n\n\n\n\x1b\x1b\t!/nNmMtfisSbwaHye ?(利"
            .chars()
            .collect(),
    );
    for base in [
        None,
        Some(Scene {
            held: 2,
            busy: ["old", "gone"],
            ..BANK
        }),
    ] {
        let mut desk = Desk::against(ALL, base);
        for _ in 0..1000 {
            match random.u8(..10) {
                0 => {
                    desk.size = if random.bool() {
                        (random.u16(..12), random.u16(..8))
                    } else {
                        (random.u16(..260), random.u16(..72))
                    }
                }
                1 => {
                    let kinds = [
                        MouseEventKind::Down(MouseButton::Left),
                        MouseEventKind::ScrollDown,
                    ];
                    desk.mouse(
                        kinds[random.usize(..2)],
                        (random.u16(..=desk.size.0), random.u16(..=desk.size.1)),
                    );
                }
                _ => drop(desk.press(&letters[random.usize(..letters.len())].to_string())),
            }
        }
        desk.size = (80, 24);
        assert!(desk.press("\x1b\x1b").ends_with("? help  q quit\n"));
    }
}

#[test]
fn the_picker_searches_and_says_what_cannot_be_attached() {
    let entry = |(pid, command, cpu): (i32, &str, f64)| Entry {
        pid,
        user: if pid == 1 { "root" } else { "bank" }.into(),
        command: command.into(),
        cpu,
        resident: 8 << 20,
        threads: 5,
        refusal: (pid == 1).then(|| "it belongs to another user".into()),
    };
    let mut picker = Picker::default();
    picker.entries = [
        (1, "/sbin/init", 0.0),
        (4311, "/srv/bank --port 80", 1.5),
        (4400, "redis-server", 0.2),
    ]
    .map(entry)
    .into();
    let mut press = |letters: &str| {
        let chosen = letters
            .chars()
            .filter_map(|letter| picker.press(key(letter).into()))
            .last();
        (
            chosen,
            text(&drawn((80, 8), |frame| picker.draw(frame, true))),
        )
    };
    let (chosen, screen) = press("G\n");
    assert_eq!(chosen, None);
    assert_snapshot!("picker", screen);
    assert_eq!(press("/red\n").0, Some(Some(4400)));
    assert_eq!(press("\x1bq").0, Some(None));
}
