.PHONY: demo test lint bench dist

# Plays a race without and with refgate, on a throwaway cluster.
demo:
	cargo test --locked --test demo

# Unit and property tests, then the tests on a throwaway cluster.
test:
	cargo test --locked --workspace

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	shellcheck .ci/run deploy/dist

# Needs root. Redraws docs/performance.svg.
bench:
	cargo bench --locked --profile dist --bench bench

# The packaged chart, an image archive and the binary, in dist/.
dist:
	deploy/dist
