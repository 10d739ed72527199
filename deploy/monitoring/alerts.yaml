# Prometheus alerting rules. See docs/monitoring.md.
groups:
  - name: overlay
    rules:
      - alert: OverlayAgentDown
        expr: up{job="overlay"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "overlay's agent on {{ $labels.instance }} does not answer."
          description: "Pods keep their traffic, but the node no longer follows the cluster."
      - alert: OverlayNodeNotReady
        expr: overlay_ready == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot serve pods."
          description: "Run `overlayctl doctor` there."
      - alert: OverlayTunnelBlocked
        expr: sum without (health) (overlay_peers{health=~"blocked.*"}) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot reach {{ $value }} running nodes through the tunnel."
          description: "`overlayctl doctor` names them, the direction and the port."
      - alert: OverlayPeerDown
        expr: max by (job) (overlay_peers{health="host_down"}) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} nodes answer no probe."
          description: "`overlayctl peers` names them."
      - alert: OverlayNarrowPath
        expr: overlay_peers_narrow > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The paths from {{ $labels.instance }} to {{ $value }} nodes carry less than its MTU."
          description: "The MTU towards them is lowered; `overlayctl doctor` gives the size."
      - alert: OverlayProblem
        expr: count by (job, code) (overlay_problems > 0)
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} nodes report {{ $labels.code }}."
          description: "`overlayctl doctor` gives the cause and the fix."
      - alert: OverlayDrops
        expr: >-
          rate(overlay_drops_total{reason!="policy_denied"}[5m]) > 1
          or rate(overlay_kernel_path_drops_total{reason!="policy_denied"}[5m]) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} drops packets as {{ $labels.reason }}."
          description: "`overlayctl trace --drops` shows the fast path's."
      - alert: OverlayPolicyDenials
        expr: >-
          rate(overlay_drops_total{reason="policy_denied"}[5m]) > 1
          or rate(overlay_kernel_path_drops_total{reason="policy_denied"}[5m]) > 1
        for: 10m
        labels: { severity: info }
        annotations:
          summary: "Policy on {{ $labels.instance }} keeps denying traffic."
          description: "`overlayctl drops` lists the flows, and `overlayctl explain` says why."
      - alert: OverlayPolicyNotEnforced
        expr: count by (job) (overlay_policy_mode{mode="audit"} == 1)
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} nodes only audit NetworkPolicies."
          description: "`overlayctl status` prints the command that ends this."
      - alert: OverlayPodsClosed
        expr: overlay_policy_closed_pods > 0 and ignoring (mode) overlay_policy_mode{mode="enforce"} == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} pods on {{ $labels.instance }} get no traffic, as their rules are unknown or too large."
          description: "`overlayctl status` names them."
      - alert: OverlayNodeAddressesLow
        expr: overlay_pod_addresses_used / (overlay_pod_addresses_capacity > 0) > 0.9
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has leased {{ $value | humanizePercentage }} of its pod addresses."
          description: "New pods there fail when none is left."
      - alert: OverlayPodNetworkLow
        expr: max by (job) (overlay_pod_network_addresses_used / (overlay_pod_network_addresses_capacity > 0)) > 0.9
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Nodes hold {{ $value | humanizePercentage }} of the pod network."
          description: "New nodes get no subnet when it is full; see `overlayctl subnets`."
      - alert: OverlayMapNearlyFull
        expr: overlay_map_entries / overlay_map_capacity > 0.9
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The map {{ $labels.map }} on {{ $labels.instance }} is {{ $value | humanizePercentage }} full."
          description: "What does not fit takes the slower kernel path, or in the case of permits is dropped."
      - alert: OverlayReconcileFailing
        expr: rate(overlay_reconcile_errors_total[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The agent on {{ $labels.instance }} keeps failing to apply its plan."
          description: "Its log says why."
      - alert: OverlayRepeatedRepairs
        expr: increase(overlay_repairs_total[30m]) > 3
        labels: { severity: warning }
        annotations:
          summary: "Something on {{ $labels.instance }} keeps changing overlay's devices, routes or rules."
          description: "The agent's log says what it put back."
      - alert: OverlayNoHandshake
        expr: overlay_wireguard_peers_without_handshake > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "WireGuard on {{ $labels.instance }} has never reached {{ $value }} nodes."
          description: "`overlayctl doctor` there tells a blocked port from a wrong key."
      - alert: OverlayEncryptionNotRequired
        expr: overlay_encryption_mode{mode="migrate"} == 1
        for: 6h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} still accepts pod traffic in clear."
          description: "Finish the change with --encryption wireguard, or off."
