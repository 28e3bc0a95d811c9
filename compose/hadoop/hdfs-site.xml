<configuration>
  <property><name>dfs.replication</name><value>1</value></property>
  <property><name>dfs.namenode.name.dir</name><value>file:///data/name</value></property>
  <property><name>dfs.namenode.safemode.extension</name><value>0</value></property>
  <property><name>dfs.datanode.data.dir</name><value>file:///data/blocks</value></property>
  <property><name>dfs.datanode.hostname</name><value>hadoop</value></property>
</configuration>
