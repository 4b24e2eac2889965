//! Which network of a Slingshot system an endpoint joins.
//!
//! Only endpoints on the same virtual network (VNI) can talk. Left alone, the provider takes that of
//! the job's *step*, the first in `SLINGSHOT_VNIS`. The second is the job's own, which all its steps
//! share. A VNI is used through a *service*, which Slurm makes on each adapter.

use crate::{Error, ErrorKind};

pub const NO_VNI: &str = "the job has no VNI on this adapter: run it with \
    `srun --network=job_vni,single_node_vni`, or set `auth_key`";

/// `struct cxi_auth_key`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct AuthKey {
    service: u32,
    vni: u16,
}

impl AuthKey {
    /// The key for `adapter`, or `None` for the provider's own choice. `setting` is written as for
    /// Mercury: `SERVICE:VNI[:INDEX]`, where a zero is looked up through `variable`.
    pub fn find(
        setting: Option<&str>,
        adapter: &str,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>, Error> {
        let list = |name| -> Vec<String> {
            variable(name).iter().flat_map(|it| it.split(',')).map(|it| it.trim().into()).collect()
        };
        let vnis = list("SLINGSHOT_VNIS");
        let Some(text) = setting.or((vnis.len() > 1).then_some("0:0")) else { return Ok(None) };
        let fields: Result<Vec<u32>, _> = text.split(':').map(|it| it.trim().parse()).collect();
        let (service, vni, index) = match fields.as_deref() {
            Ok(&[service, vni @ ..=0xffff]) => (service, vni, 1),
            Ok(&[service, 0, index]) => (service, 0, index),
            _ => {
                let why =
                    format_args!("`auth_key` is `{text}`, not SERVICE:VNI or SERVICE:0:INDEX");
                return Err(Error::new(ErrorKind::InvalidAddress, why));
            }
        };
        let of_job = || vnis.get(index as usize)?.parse().ok();
        let of_adapter = || {
            let position = list("SLINGSHOT_DEVICES").iter().position(|it| it == adapter)?;
            list("SLINGSHOT_SVC_IDS").get(position)?.parse().ok()
        };
        let vni = Some(vni as u16).filter(|it| *it != 0).or_else(of_job);
        let service = Some(service).filter(|it| *it != 0).or_else(of_adapter);
        let key = service.zip(vni).map(|(service, vni)| Some(Self { service, vni }));
        key.ok_or_else(|| Error::new(ErrorKind::Unsupported, NO_VNI))
    }
}

#[test]
fn two_steps_of_a_job_get_its_vni_and_a_setting_overrides_that() {
    let find = |setting, vnis: &str| {
        let variable = |name: &str| match name {
            "SLINGSHOT_VNIS" => Some(vnis.into()),
            "SLINGSHOT_DEVICES" => Some("cxi0,cxi1".into()),
            _ => Some("7,8".into()),
        };
        let key = AuthKey::find(setting, "cxi1", variable).map_err(|error| error.to_string());
        key.map(|key| key.map(|key| (key.service, key.vni)))
    };
    assert_eq!(
        [find(None, "100,99"), find(None, "101, 99")],
        [Ok(Some((8, 99))), Ok(Some((8, 99)))]
    );
    assert_eq!(find(None, "100"), Ok(None));
    assert_eq!(find(Some("3:4"), ""), Ok(Some((3, 4))));
    assert_eq!(find(Some("0:0:0"), "100,99"), Ok(Some((8, 100))));
    assert!(find(Some("0:0:1"), "100").unwrap_err().contains("--network=job_vni"));
    for bad in ["", "1", "1:70000", "1:2:3", "a:b"] {
        assert!(find(Some(bad), "100,99").unwrap_err().contains("SERVICE:VNI"));
    }
}
