//! A device that belongs to the app.

use super::*;

#[test]
fn a_lent_device_runs_a_model_until_it_is_lost() {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle());
    let adapter = pollster::block_on(instance.request_adapter(&Default::default())).unwrap();
    let (plain, queue) = pollster::block_on(adapter.request_device(&Default::default())).unwrap();
    assert!(refusal(Device::lent(&adapter, &plain, &queue, &lasting_cache())).contains("has no subgroup operations"));

    let (device, queue) = pollster::block_on(adapter.request_device(&Device::descriptor(&adapter))).unwrap();
    let (file, options) = open(&granite(), None);
    let model =
        Model::load(file, &Device::lent(&adapter, &device, &queue, &lasting_cache()).unwrap(), &options, &mut |_| {})
            .unwrap();
    let expected = alone(&load(&granite(), &DeviceChoice::Gpu, None).unwrap(), &[1], &seeded(3));
    assert_eq!(alone(&model, &[1], &seeded(3)), expected);

    device.destroy();
    for _ in 0..2 {
        assert!(matches!(model.complete("a", &seeded(3)).unwrap().finish(), Err(Error::Device(_))));
    }
    assert!(model.activity().failure.is_some());
}
