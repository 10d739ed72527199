//! One image for several processors, as an archive of an OCI image layout.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::VERSION;
use super::checksums::sha256;
use super::image::{Image, Layer};
use super::rootfs::{RootFs, tar};
use crate::process;

const INDEX: &str = "application/vnd.oci.image.index.v1+json";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const CONFIG: &str = "application/vnd.oci.image.config.v1+json";

pub fn file_name() -> String {
    format!("overlay-{VERSION}-oci.tar")
}

pub struct Layout(RootFs);

impl Layout {
    /// Lays `images` out in `directory`, under the name that the manifests use.
    pub fn of(images: &[Image], directory: &Path) -> Result<Self> {
        let layout = Self(RootFs::new(directory)?);
        let manifests = images.iter().map(|image| layout.add_image(image));
        let manifests: Vec<_> = manifests.collect::<Result<_>>()?;
        let index = layout.add_json(INDEX, json!({"manifests": manifests}))?;
        let top = json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": [index]});
        fs::write(directory.join("index.json"), top.to_string())?;
        let version = json!({"imageLayoutVersion": "1.0.0"});
        fs::write(directory.join("oci-layout"), version.to_string())?;
        // A kubelet asks for `overlay` by its full name.
        layout.rename("docker.io/library/overlay")?;
        Ok(layout)
    }

    pub fn unpack(archive: &Path, directory: &Path) -> Result<Self> {
        RootFs::unpack(archive, directory).map(Self)
    }

    /// Sets the name that an import gives the image. Its digest stays.
    pub fn rename(&self, repository: &str) -> Result<()> {
        let mut top = self.top()?;
        top["manifests"][0]["annotations"] = json!({
            "io.containerd.image.name": format!("{repository}:{VERSION}"),
            "org.opencontainers.image.ref.name": VERSION,
        });
        let path = self.0.path().join("index.json");
        Ok(fs::write(path, top.to_string())?)
    }

    /// The bytes that a registry serves for the image's tag.
    pub fn index(&self) -> Result<Vec<u8>> {
        let top = self.top()?;
        let digest = top["manifests"][0]["digest"].as_str();
        let blob = digest
            .context("the archive has no image")?
            .replace(':', "/");
        Ok(fs::read(self.0.path().join("blobs").join(blob))?)
    }

    /// Removes the directory.
    pub fn into_archive(self, archive: &Path) -> Result<()> {
        process::run(tar(self.0.path(), archive).args(["oci-layout", "index.json", "blobs"]))?;
        Ok(fs::remove_dir_all(self.0.path())?)
    }

    fn top(&self) -> Result<Value> {
        let text = fs::read(self.0.path().join("index.json"))?;
        Ok(serde_json::from_slice(&text)?)
    }

    fn add_image(&self, image: &Image) -> Result<Value> {
        let layer_type = match image.form {
            Layer::Gzipped => "application/vnd.oci.image.layer.v1.tar+gzip",
            Layer::Plain => "application/vnd.oci.image.layer.v1.tar",
        };
        let manifest = json!({
            "config": self.add_blob(CONFIG, &image.config())?,
            "layers": [self.add_blob(layer_type, &image.layer())?],
        });
        let mut descriptor = self.add_json(MANIFEST, manifest)?;
        descriptor["platform"] = json!({"os": "linux", "architecture": image.arch.name()});
        Ok(descriptor)
    }

    fn add_json(&self, media_type: &str, mut document: Value) -> Result<Value> {
        document["schemaVersion"] = 2.into();
        document["mediaType"] = media_type.into();
        // `into_archive` leaves it out.
        let draft = self.0.path().join("draft.json");
        fs::write(&draft, document.to_string())?;
        self.add_blob(media_type, &draft)
    }

    /// Returns its descriptor.
    fn add_blob(&self, media_type: &str, file: &Path) -> Result<Value> {
        let (digest, size) = (sha256(file)?, fs::metadata(file)?.len());
        self.0.add(file, &format!("blobs/sha256/{digest}"))?;
        Ok(json!({"mediaType": media_type, "digest": format!("sha256:{digest}"), "size": size}))
    }
}
