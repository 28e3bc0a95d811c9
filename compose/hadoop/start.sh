#!/usr/bin/env bash
# All daemons of a cluster with one node. If one of them ends, so does the container.
set -euo pipefail
trap 'kill $(jobs -p) 2> /dev/null; wait' EXIT

test -d /data/name/current || hdfs namenode -format -nonInteractive
# YARN's services keep their registry in ZooKeeper, which is among Hadoop's jars.
HADOOP_OPTS=-Dzookeeper.admin.enableServer=false hadoop org.apache.zookeeper.server.ZooKeeperServerMain 2181 /data/zookeeper &
hdfs namenode &
hdfs datanode &

for _ in $(seq 60); do
    hdfs dfs -mkdir -p /user/airflow /data/scratch/.yarn/services && break
    sleep 2
done
hdfs dfs -chown airflow /user/airflow /data/scratch/.yarn/services

yarn resourcemanager &
yarn nodemanager &
wait -n
