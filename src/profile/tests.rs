use super::*;
use crate::model::metric::HeapMetric;

#[test]
fn a_metric_can_be_added_between_those_of_the_heap() {
    let mut profile = Profile::default();
    for record in [
        r#"{"metric":{"name":"early","unit":"count"}}"#,
        r#"{"heap":{"interval":1,"from_start":false,"checked":false}}"#,
        r#"{"metric":{"name":"late","unit":"bytes"}}"#,
        r#"{"leaks":[]}"#,
    ] {
        profile
            .apply(serde_json::from_str(record).unwrap())
            .unwrap();
    }

    let metrics = &profile.metrics;
    assert!(metrics.events().eq([MetricId(6), MetricId(12)]));
    assert_eq!(metrics.of_heap(HeapMetric::InuseSpace), Some(MetricId(7)));
    assert_eq!(metrics.of_heap(HeapMetric::LeakedSpace), Some(MetricId(13)));
}
