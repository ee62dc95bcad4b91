# Development servers. They have no password, so each is published on 127.0.0.1 only.
#
#   docker compose up -d --wait redis8               redis://127.0.0.1:6379   search and JSON built in
#   docker compose up -d --wait stack                redis://127.0.0.1:6380   Redis Stack, its predecessor
#   docker compose up -d --wait plain                redis://127.0.0.1:6381   no modules
#   docker compose --profile cluster run --rm init   redis://127.0.0.1:7001   three primaries
name: rlj-om

x-plain-image: &plain-image redis:7.4.11

x-health: &health
  test: ["CMD-SHELL", "redis-cli -p $${PORT:-6379} ping | grep -q PONG"]
  interval: 2s
  timeout: 2s
  retries: 30

x-node: &node
  image: *plain-image
  profiles: [cluster]
  healthcheck: *health

services:
  redis8:
    image: redis:8.2.11
    # By default a search that times out returns part of its rows, with no error.
    command: redis-server --appendonly yes --search-on-timeout fail
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis8:/data"]
    healthcheck: *health

  stack:
    image: redis/redis-stack-server:7.4.0-v8
    environment:
      REDIS_ARGS: --appendonly yes
    ports: ["127.0.0.1:6380:6379"]
    volumes: ["stack:/data"]
    healthcheck: *health

  plain:
    image: *plain-image
    command: redis-server --appendonly yes
    ports: ["127.0.0.1:6381:6379"]
    volumes: ["plain:/data"]
    healthcheck: *health

  # A node tells its peers and its clients one address. The nodes share node1's network, and their ports are
  # published unchanged, so 127.0.0.1 is right both inside it and on the host.
  node1:
    <<: *node
    command: redis-server --port 7001 --appendonly yes --cluster-enabled yes --cluster-announce-ip 127.0.0.1
    environment: { PORT: 7001 }
    ports: ["127.0.0.1:7001:7001", "127.0.0.1:7002:7002", "127.0.0.1:7003:7003"]
    volumes: ["node1:/data"]

  node2:
    <<: *node
    command: redis-server --port 7002 --appendonly yes --cluster-enabled yes --cluster-announce-ip 127.0.0.1
    environment: { PORT: 7002 }
    network_mode: service:node1
    volumes: ["node2:/data"]

  node3:
    <<: *node
    command: redis-server --port 7003 --appendonly yes --cluster-enabled yes --cluster-announce-ip 127.0.0.1
    environment: { PORT: 7003 }
    network_mode: service:node1
    volumes: ["node3:/data"]

  # Forms the cluster, unless the volumes hold one already, and exits once it is up.
  init:
    image: *plain-image
    profiles: [cluster]
    network_mode: service:node1
    depends_on:
      node1: { condition: service_healthy }
      node2: { condition: service_healthy }
      node3: { condition: service_healthy }
    command:
      - sh
      - -ec
      - |
        redis-cli -p 7001 cluster info | grep -q cluster_slots_assigned:16384 ||
          redis-cli --cluster create 127.0.0.1:7001 127.0.0.1:7002 127.0.0.1:7003 --cluster-yes
        for port in 7001 7002 7003; do
          until redis-cli -p $$port cluster info | grep -q cluster_state:ok; do sleep 0.2; done
        done

volumes:
  redis8:
  stack:
  plain:
  node1:
  node2:
  node3:
