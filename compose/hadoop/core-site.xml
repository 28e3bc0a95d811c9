<configuration>
  <property><name>fs.defaultFS</name><value>hdfs://hadoop:8020</value></property>
  <property><name>hadoop.tmp.dir</name><value>/data/scratch</value></property>
  <property><name>hadoop.registry.zk.quorum</name><value>hadoop:2181</value></property>
  <!-- The ResourceManager submits each service as its user. -->
  <property><name>hadoop.proxyuser.hadoop.hosts</name><value>*</value></property>
  <property><name>hadoop.proxyuser.hadoop.users</name><value>airflow</value></property>
  <property><name>hadoop.user.group.static.mapping.overrides</name><value>dr.who=;airflow=airflow</value></property>
</configuration>
