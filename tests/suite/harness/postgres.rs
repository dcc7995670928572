//! A PostgreSQL server on loopback, with pgbench's tables.

use super::*;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

pub struct Postgres {
    server: Option<Running>,
    data: PathBuf,
    client: String,
}

/// It refuses to run as root.
fn program(data: &Path, name: &str, arguments: &str) -> Command {
    let versions = std::fs::read_dir("/usr/lib/postgresql").unwrap();
    let programs = versions
        .map(|entry| entry.unwrap().path().join("bin"))
        .max()
        .unwrap();

    let mut setpriv = command("setpriv");
    setpriv.args(if is_root() {
        &["--reuid=65534", "--regid=65534", "--clear-groups"][..]
    } else {
        &[]
    });
    setpriv
        .arg(programs.join(name))
        .args(arguments.split(' '))
        .current_dir(data);
    setpriv
}

impl Postgres {
    pub fn start(directory: &Path) -> Postgres {
        let (data, port) = (directory.join("postgres"), servers::free_port());
        std::fs::create_dir(&data).unwrap();
        std::fs::set_permissions(&data, std::fs::Permissions::from_mode(0o777)).unwrap();
        run(&mut program(&data, "initdb", "-N -A trust -U bench -D db")).ok();

        let settings = format!("-D db -F -h 127.0.0.1 -p {port} -k {}", data.display());
        let server = spawn(&mut program(&data, "postgres", &settings));
        let client = format!("-h 127.0.0.1 -p {port} -U bench");
        until("it takes the tables", || {
            run(&mut program(
                &data,
                "pgbench",
                &format!("{client} -i postgres"),
            ))
            .code
                == Some(0)
        });
        Postgres {
            server: Some(server),
            data,
            client,
        }
    }

    pub fn pid(&self) -> i32 {
        self.server.as_ref().unwrap().pid()
    }

    /// Returns once all the clients are served.
    pub fn load(&self, clients: usize, seconds: u32) -> Running {
        let arguments = format!("{} -n -c {clients} -T {seconds} postgres", self.client);
        let load = spawn(&mut program(&self.data, "pgbench", &arguments));

        let serves_client = |pid: &i32| {
            std::fs::read_to_string(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|title| title.contains("127.0.0.1("))
        };
        until("the clients are served", || {
            children_of(self.pid())
                .into_iter()
                .filter(serves_client)
                .count()
                == clients
        });
        load
    }
}

impl Drop for Postgres {
    /// Its processes have sessions of their own, so only it can end them.
    fn drop(&mut self) {
        signal(self.pid(), libc::SIGINT);
        self.server.take().map(Running::finish);
    }
}
