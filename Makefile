export PATH := $(CURDIR)/.tools/bin:$(PATH):/usr/sbin:/sbin

# Only the lab needs root, so only the test and benchmark programs are run with it.
ifneq ($(shell id -u),0)
AS_ROOT := --config 'target."cfg(all())".runner=["sudo", "--preserve-env", "env", "PATH=$(PATH)"]'
endif

.PHONY: demo demo-down test simulate bench soak dist

demo:
	scripts/tools.sh demo
	cargo build --locked
	scripts/demo.sh up

demo-down:
	scripts/demo.sh down

test:
	scripts/tools.sh test
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	shellcheck .ci/run scripts/*.sh tests/lab/*.sh
	actionlint
	cargo test --locked --lib
	cargo test --locked --lib $(AS_ROOT) -- --ignored contract
	TF_ACC=1 SLOW=$(SLOW) cargo test --locked --test acceptance $(AS_ROOT) -- --test-threads 5 $(ONLY)

simulate:
	SEEDS=$(or $(SEEDS),100000) KILL_EVERY=1 cargo test --locked --release --lib simulation

bench:
	scripts/tools.sh test
	LAB_DOCKER=$(or $(LAB_DOCKER),recent) cargo bench --locked --bench lab $(AS_ROOT) -- $(ONLY)

soak:
	$(MAKE) bench ONLY="soak soak-systemd" LAB_DOCKER=both

dist:
	scripts/tools.sh dist
	scripts/dist.sh
