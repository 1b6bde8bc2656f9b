.PHONY: demo quick test lint bench dist

# Plays a race without and with refgate, on a throwaway cluster.
demo:
	cargo test --locked --test demo

# All the tests that need no cluster.
quick:
	cargo test --locked --bin refgate --test cli --test files

# Those, and the tests on throwaway clusters.
test:
	cargo test --locked --workspace

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	shellcheck .ci/run .ci/actionlint deploy/dist
	.ci/actionlint .github/workflows/*.yml
	deploy/dist crate

# Needs root. Redraws docs/performance.svg. LONG=1 adds the long sections.
bench:
	cargo bench --locked --profile dist --bench bench -- $(if $(LONG),--long)

# The packaged chart and an image archive, in dist/. STEP chooses one step of a release instead.
dist:
	deploy/dist $(STEP)
