CARGO ?= cargo
PREFIX ?= /usr/local
BUILT := $(or $(CARGO_TARGET_DIR),target)/release
TOOLS := target/tools
SCRIPTS_JS := src/export/flamegraph.js fixtures/stacks/hot.js

.PHONY: build dist install uninstall demo test test-platforms test-aarch64 check-aarch64 lint bench soak fuzz check-install clean

build:
	$(CARGO) build --release --locked

# DIST_ARCH=aarch64 builds for that processor.
dist:
	$(if $(DIST_ARCH),scripts/install-tools cross)
	CARGO="$(CARGO)" DIST_ARCH="$(DIST_ARCH)" scripts/dist

# Each entry is a kind for --generate, and where it goes below PREFIX/share, with % for the program.
GENERATED := man:man/man1/%.1 bash:bash-completion/completions/% zsh:zsh/site-functions/_% fish:fish/vendor_completions.d/%.fish
each_file = set -e; root="$(DESTDIR)$(PREFIX)"; for program in rstack rtop; do $(1); for entry in $(GENERATED); do \
	file="$$root/share/$$(echo "$${entry\#*:}" | sed "s/%/$$program/")"; $(2); done; done

# Under sudo there is often no cargo, and then it installs what `make` has built.
install: $(if $(shell command -v $(CARGO)),build)
	$(call each_file,install -D "$(BUILT)/$$program" "$$root/bin/$$program",\
		"$(BUILT)/$$program" --generate "$${entry%%:*}" >"$(BUILT)/generated"; install -D -m 644 "$(BUILT)/generated" "$$file"; rm "$(BUILT)/generated")

uninstall:
	$(call each_file,rm -f "$$root/bin/$$program",rm -f "$$file")

# The demo lets the descendants of this shell attach, which is what Yama asks for.
demo: build
	$(CC) -O2 -g -pthread fixtures/demo.c -o target/demo
	@target/demo 3600 & demo=$$!; trap 'kill $$demo' EXIT; trap exit INT TERM HUP; \
	while kill -0 $$demo && [ "$$(ls /proc/$$demo/task | wc -l)" -lt 7 ]; do sleep 0.05; done; \
	if [ -t 0 ] && [ -t 1 ]; then target/release/rtop --attach $$demo; \
	else target/release/rtop --attach $$demo --duration 3; fi

test:
	scripts/install-tools test
	$(CARGO) test --locked --no-fail-fast

# SYSTEMS picks some of them, as in: make test-platforms SYSTEMS="glibc-2.17 linux-6.1"
test-platforms:
	scripts/install-tools test
	CARGO="$(CARGO)" scripts/test-platforms $(SYSTEMS)

# GUESTS picks some of them, as in: make test-aarch64 GUESTS=root,user
test-aarch64:
	scripts/install-tools aarch64
	CARGO="$(CARGO)" scripts/test-aarch64 $(GUESTS)

check-aarch64:
	scripts/install-tools cross
	CARGO="$(CARGO)" scripts/cargo-aarch64 check --locked --all-targets

lint:
	scripts/install-tools lint
	$(CARGO) fmt --check
	rustfmt --check --edition 2024 src/heap/agent/main.rs fixtures/heap/*.rs fixtures/memory/*.rs fixtures/probes/*.rs fixtures/values/containers.rs
	$(CARGO) clippy --locked --all-targets -- -D warnings
	shellcheck .ci/run scripts/*
	$(TOOLS)/bin/ruff check --quiet --no-cache fixtures
	$(TOOLS)/bin/mypy --strict --cache-dir target/mypy fixtures/stacks/threads.py fixtures/harm/tcdrain.py fixtures/runtimes/*.py
	test -z "$$(gofmt -l fixtures)"
	GOCACHE=$(CURDIR)/target/tmp/go go vet fixtures/stacks/go/*.go
	GOCACHE=$(CURDIR)/target/tmp/go go vet fixtures/runtimes/go/*.go
	GOCACHE=$(CURDIR)/target/tmp/go go vet fixtures/probes/go/*.go
	NODE_PATH=$(TOOLS)/node_modules $(TOOLS)/node_modules/.bin/eslint --config .ci/eslint.config.cjs $(SCRIPTS_JS)
	$(TOOLS)/node_modules/.bin/tsc --noEmit --allowJs --checkJs --strict --target es2022 --skipLibCheck \
		--moduleResolution node --typeRoots $(TOOLS)/node_modules/@types $(SCRIPTS_JS) .ci/flamegraph.d.ts

bench:
	scripts/install-tools bench
	$(CARGO) bench --locked --bench compare

soak:
	scripts/install-tools test
	$(CARGO) bench --locked --bench compare -- soak heap-soak check-soak keep-soak

fuzz:
	scripts/fuzz

check-install:
	scripts/check-install

clean:
	$(CARGO) clean
