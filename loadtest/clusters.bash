#!/usr/bin/env bash
# The part of `compare` that starts three nodes of each server, on loopback and both cores.
# shellcheck disable=SC2154 # The variables that are not set here are those of `compare`.

# Nodes must know each other's ports before they start. These are below the range that the kernel hands out.
next_port=$((20000 + RANDOM % 10000))

# take_ports ARRAY: fills the array with three ports that no socket has.
take_ports() {
    local -n taken=$1
    taken=()
    while ((${#taken[@]} < 3)); do
        next_port=$((next_port + 1))
        grep -qs "$(printf ':%04X ' "$next_port")" /proc/net/tcp{,6} || taken+=("$next_port")
    done
}

# await NAME COMMAND...: waits until the command succeeds, for as long as every server lives.
await() {
    local deadline=$((SECONDS + 120)) pid
    until "${@:2}" &>"$dir/$1-check.log"; do
        for pid in "${pids[@]}"; do kill -0 "$pid" 2>/dev/null || deadline=0; done
        if ((SECONDS > deadline)); then
            tail -n 5 "$dir/$1"-*.log >&2
            die "$1 did not form a cluster; the ends of its logs are above"
        fi
        sleep 0.3
    done
}

# Each row's load is one family or one queue, and so uses one partition. With no others, the first node leads it whatever
# its name. A shard stays on its core, so the followers are given the other one.
start_corecast_cluster() {
    local peer native nats amqp http peers node
    take_ports peer && take_ports native && take_ports nats && take_ports amqp && take_ports http
    printf -v peers '127.0.0.1:%s,' "${peer[@]}"
    (umask 077 && "$corecast" cluster key >"$dir/key")
    echo 'cluster.partitions = 1' >"$dir/corecast.toml"
    for node in 0 1 2; do
        spawn "corecast-$node" $((node > 0)) "$corecast" serve --config "$dir/corecast.toml" --shards 1 \
            --data-dir "$dir/corecast-$node" --cluster "127.0.0.1:${peer[node]}" --peers "${peers%,}" \
            --cluster-key-file "$dir/key" --listen "127.0.0.1:${native[node]}" --nats "127.0.0.1:${nats[node]}" \
            --amqp "127.0.0.1:${amqp[node]}" --http "127.0.0.1:${http[node]}"
        options+=(--server "native-$node=corecast://127.0.0.1:${native[node]}")
        options+=(--server "nats-$node=nats://127.0.0.1:${nats[node]}")
    done
    options+=(--server "amqp=amqp://127.0.0.1:${amqp[0]}")
    await corecast is_led_by "127.0.0.1:${peer[0]}" "http://127.0.0.1:${http[0]}"
    await corecast probe "corecast://127.0.0.1:${native[0]}"
}

# is_led_by NODE URL: succeeds if the cluster at that URL is whole, and has that leader.
is_led_by() { "$corecast" cluster status --json --http "$2" | grep "\"leader\": *\"$1\""; }

# probe URL [OPTIONS]: has one message stored there.
probe() { "$loadtest" persistent --messages 1 --warm-up 0s --timeout 3s --server "$@"; }

# The plan has node-0 lead each stream, and the load generator checks the leader and the copies in every round.
# The routes have TLS, as the links between corecast's nodes always do.
start_nats_cluster() {
    local client route routes node pem=$dir/route.pem
    take_ports client && take_ports route
    printf -v routes '"nats://127.0.0.1:%s",' "${route[@]}"
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=route \
        -addext subjectAltName=IP:127.0.0.1 -keyout "$pem.key" -out "$pem" 2>"$dir/openssl.log" ||
        die "cannot make a certificate for nats-server's routes; install openssl: $(tail -n 1 "$dir/openssl.log")"
    for node in 0 1 2; do
        cat >"$dir/nats-server-$node.conf" <<END
cluster {
    name: compare
    listen: "127.0.0.1:${route[node]}"
    routes: [${routes%,}]
    tls { cert_file: "$pem", key_file: "$pem.key", ca_file: "$pem" }
}
END
        spawn "nats-server-$node" 0,1 "$nats_server" --config "$dir/nats-server-$node.conf" --name "node-$node" \
            --addr 127.0.0.1 --port "${client[node]}" --jetstream --store_dir "$dir/nats-server-$node"
        options+=(--server "nats-server-$node=nats://127.0.0.1:${client[node]}")
    done
    await nats-server probe "nats://127.0.0.1:${client[0]}" --replicas 3 --leader node-0
}

# The nodes have a port mapper and a cookie of their own, and so leave any other RabbitMQ on this machine alone.
start_rabbitmq_cluster() {
    local amqp peer mapper node program home=$dir/rabbitmq
    take_ports amqp && take_ports peer && take_ports mapper
    program=$(command -v "$rabbitmq_server") || die "there is no $rabbitmq_server; correct --rabbitmq-server"
    mkdir "$home"
    echo '[].' >"$home/plugins"
    (umask 077 && echo "$SRANDOM$SRANDOM$SRANDOM$SRANDOM" >"$home/.erlang.cookie")
    local erlang=(env "PATH=$(dirname "$program"):$PATH" "HOME=$home" "ERL_CRASH_DUMP=$home/crash"
        ERL_EPMD_ADDRESS=127.0.0.1 "ERL_EPMD_PORT=${mapper[0]}"
        'ERL_AFLAGS=-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}')
    spawn rabbitmq-mapper 0,1 "${erlang[@]}" epmd
    for node in 0 1 2; do
        cat >"$home/$node.conf" <<END
listeners.tcp.1 = 127.0.0.1:${amqp[node]}
distribution.listener.interface = 127.0.0.1
cluster_formation.peer_discovery_backend = classic_config
cluster_formation.classic_config.nodes.0 = node-0@localhost
cluster_formation.classic_config.nodes.1 = node-1@localhost
cluster_formation.classic_config.nodes.2 = node-2@localhost
queue_leader_locator = client-local
END
        # RABBITMQ_ALLOW_INPUT makes the start script exec Erlang, so that the pid is the node's.
        spawn "rabbitmq-$node" 0,1 "${erlang[@]}" RABBITMQ_ALLOW_INPUT=1 "RABBITMQ_NODENAME=node-$node@localhost" \
            "RABBITMQ_DIST_PORT=${peer[node]}" "RABBITMQ_CONFIG_FILE=$home/$node.conf" \
            "RABBITMQ_ENABLED_PLUGINS_FILE=$home/plugins" "RABBITMQ_MNESIA_BASE=$home/data" \
            "RABBITMQ_LOG_BASE=$home" RABBITMQ_LOGS=- "$program" -noinput
    done
    for node in 0 1 2; do await rabbitmq grep -q 'Server startup complete' "$dir/rabbitmq-$node.log"; done

    # AMQP does not say where a queue is, so RabbitMQ is asked about one that is declared as the measured ones are.
    local url=amqp://127.0.0.1:${amqp[0]} members
    local queue=("$loadtest" backlog --server "$url" --queue-type quorum --name probe --messages 1)
    "${queue[@]}" --fill-only >/dev/null
    members=$("${erlang[@]}" rabbitmq-queues --node node-0@localhost quorum_status probe)
    [[ $(grep -c 'node-0@localhost.*leader\|node-[12]@localhost.*follower' <<<"$members") == 3 ]] ||
        die "a quorum queue is not led by the first node and followed by the other two: $members"
    "${queue[@]}" --drain-only >/dev/null
    options+=(--server "rabbitmq=$url")
}
