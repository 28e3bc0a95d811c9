<configuration>
  <property><name>yarn.webapp.api-service.enable</name><value>true</value></property>
  <property><name>yarn.resourcemanager.hostname</name><value>hadoop</value></property>
  <property><name>yarn.resourcemanager.placement-constraints.handler</name><value>scheduler</value></property>
  <property><name>yarn.nodemanager.hostname</name><value>hadoop</value></property>
  <property><name>yarn.nodemanager.log-dirs</name><value>/data/logs</value></property>
  <property><name>yarn.nodemanager.resource.memory-mb</name><value>12288</value></property>
  <property><name>yarn.nodemanager.resource.cpu-vcores</name><value>16</value></property>
  <property><name>yarn.nodemanager.vmem-check-enabled</name><value>false</value></property>
  <property><name>yarn.nodemanager.disk-health-checker.max-disk-utilization-per-disk-percentage</name><value>99</value></property>
  <property><name>yarn.scheduler.minimum-allocation-mb</name><value>128</value></property>
  <property><name>yarn.service.am-resource.memory</name><value>512</value></property>
  <property><name>yarn.service.am.java.opts</name><value>-Xmx256m --add-opens=java.base/java.lang=ALL-UNNAMED</value></property>
  <property><name>yarn.service.classpath</name><value>/opt/hadoop/share/hadoop/common/*,/opt/hadoop/share/hadoop/common/lib/*,/opt/hadoop/share/hadoop/hdfs/*,/opt/hadoop/share/hadoop/hdfs/lib/*,/opt/hadoop/share/hadoop/yarn/*,/opt/hadoop/share/hadoop/yarn/lib/*</value></property>
</configuration>
