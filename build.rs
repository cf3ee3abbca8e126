fn main() -> std::io::Result<()> {
    tonic_prost_build::configure()
        .build_client(false)
        .compile_protos(&["proto/tfplugin5.proto", "proto/controller.proto"], &["proto"])
}
