# For `promtool test rules`: a node is well for half an hour, and then everything goes wrong.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="overlay"}', values: 1x30 0x30 }
      - { series: 'overlay_ready{job="overlay"}', values: 1x30 0x30 }
      - { series: 'overlay_peers{job="overlay",health="blocked_inbound"}', values: 0x30 1x30 }
      - { series: 'overlay_peers{job="overlay",health="host_down"}', values: 0x30 1x30 }
      - { series: 'overlay_peers_narrow{job="overlay"}', values: 0x30 1x30 }
      - { series: 'overlay_problems{job="overlay",code="NoPodCIDR"}', values: _x30 1x30 }
      - { series: 'overlay_drops_total{job="overlay",reason="unknown_node"}', values: 5x30 5+600x30 }
      - { series: 'overlay_drops_total{job="overlay",reason="policy_denied"}', values: 5x30 5+600x30 }
      - { series: 'overlay_policy_mode{job="overlay",instance="a",mode="audit"}', values: 0x30 1x30 }
      - { series: 'overlay_policy_mode{job="overlay",instance="b",mode="enforce"}', values: 1x60 }
      - { series: 'overlay_policy_closed_pods{job="overlay",instance="b"}', values: 0x30 1x30 }
      - { series: 'overlay_wireguard_peers_without_handshake{job="overlay"}', values: 0x30 1x30 }
      - { series: 'overlay_encryption_mode{job="overlay",mode="migrate"}', values: 0x30 1x400 }
      - { series: 'overlay_pod_addresses_used{job="overlay"}', values: 100x30 250x30 }
      - { series: 'overlay_pod_addresses_capacity{job="overlay"}', values: 253x30 253x30 }
      - { series: 'overlay_pod_network_addresses_used{job="overlay"}', values: 512x30 1024x30 }
      - { series: 'overlay_pod_network_addresses_capacity{job="overlay"}', values: 1024x30 1024x30 }
      - { series: 'overlay_map_entries{job="overlay",map="pods"}', values: 100x30 4000x30 }
      - { series: 'overlay_map_capacity{job="overlay",map="pods"}', values: 4096x30 4096x30 }
      - { series: 'overlay_reconcile_errors_total{job="overlay"}', values: 0x30 0+1x30 }
      - { series: 'overlay_repairs_total{job="overlay"}', values: 1x30 1+1x30 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 29m, exp_samples: [] }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 55m
        exp_samples:
          - { labels: '{alertname="OverlayAgentDown"}', value: 1 }
          - { labels: '{alertname="OverlayNodeNotReady"}', value: 1 }
          - { labels: '{alertname="OverlayTunnelBlocked"}', value: 1 }
          - { labels: '{alertname="OverlayPeerDown"}', value: 1 }
          - { labels: '{alertname="OverlayNarrowPath"}', value: 1 }
          - { labels: '{alertname="OverlayProblem"}', value: 1 }
          - { labels: '{alertname="OverlayDrops"}', value: 1 }
          - { labels: '{alertname="OverlayPolicyDenials"}', value: 1 }
          - { labels: '{alertname="OverlayPolicyNotEnforced"}', value: 1 }
          - { labels: '{alertname="OverlayPodsClosed"}', value: 1 }
          - { labels: '{alertname="OverlayNoHandshake"}', value: 1 }
          - { labels: '{alertname="OverlayNodeAddressesLow"}', value: 1 }
          - { labels: '{alertname="OverlayPodNetworkLow"}', value: 1 }
          - { labels: '{alertname="OverlayMapNearlyFull"}', value: 1 }
          - { labels: '{alertname="OverlayReconcileFailing"}', value: 1 }
          - { labels: '{alertname="OverlayRepeatedRepairs"}', value: 1 }
      - expr: count by (alertname) (ALERTS{alertstate="firing",alertname="OverlayEncryptionNotRequired"})
        eval_time: 7h
        exp_samples:
          - { labels: '{alertname="OverlayEncryptionNotRequired"}', value: 1 }
