# The builder needs Rust, a C compiler and a static glibc.
ARG BUILDER=docker.io/library/rust:1.95-bookworm
FROM ${BUILDER} AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY tests/harness tests/harness
COPY src src
COPY deploy/helm/refgate/files/producers.yaml deploy/helm/refgate/files/producers.yaml
# Naming the target keeps crt-static away from procedural macros, which cannot be linked statically.
RUN target=$(rustc --print host-tuple) \
 && RUSTFLAGS="-C target-feature=+crt-static" cargo build --profile dist --locked --bin refgate --target "$target" \
 && mkdir -p /out/etc \
 && cp "target/$target/dist/refgate" /out/ \
 && echo 'hosts: files dns' > /out/etc/nsswitch.conf

FROM scratch
COPY --from=build /out/ /
COPY LICENSE /LICENSE
USER 65532:65532
ENTRYPOINT ["/refgate"]
