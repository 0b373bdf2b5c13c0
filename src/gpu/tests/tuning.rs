use super::*;
use crate::gpu::tune;

#[test]
fn tuned_tiles_are_cached_and_a_damaged_cache_is_ignored() {
    let mut case = Case::new(1);
    let x = case.input(64);
    let y = case.linear(x, Format::F16, 9);
    let graph = case.finish(y);
    for gpu in GPUS.iter() {
        let cache = tempfile::tempdir().unwrap();
        let settings = Settings { cache: Some(cache.path().to_owned()), ..Default::default() };
        let loaded = || GpuExecutor::new(gpu, graph.clone(), &settings, &mut |_| {}).unwrap();

        let report = tune(gpu, graph.clone(), &Settings::default(), cache.path(), &mut |_| {}).unwrap();
        assert_eq!(report.iter().map(|tuned| tuned.tokens).collect::<Vec<_>>(), [1, 2, 4, 8]);
        for tuned in &report {
            assert_eq!(loaded().sites(tuned.tokens).unwrap()[0].1.to_string(), tuned.tile);
        }

        let path = std::fs::read_dir(cache.path().join("tiles")).unwrap().next().unwrap().unwrap().path();
        let good = std::fs::read_to_string(&path).unwrap();
        let defaults = guarded(gpu, &graph).sites(8).unwrap();
        let stale = good.replace("\"measured_on\": \"", "\"measured_on\": \"another ");
        for damaged in [good[..good.len() / 2].to_owned(), stale, good.replace("\"rows\": ", "\"rows\": 77")] {
            std::fs::write(&path, damaged).unwrap();
            assert_eq!(loaded().sites(8).unwrap(), defaults);
        }
        tune(gpu, graph.clone(), &Settings::default(), cache.path(), &mut |_| {}).unwrap();
        assert!(!std::fs::read_to_string(&path).unwrap().contains("\"rows\": 77"));
    }
}
