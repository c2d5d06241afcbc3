<?xml version="1.0" encoding="UTF-8"?>
<!-- Only lists jars: the testbed copies one profile's dependencies into each class path. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>dlq-warden</groupId>
  <artifactId>testbed</artifactId>
  <version>0</version>
  <packaging>pom</packaging>

  <dependencies>
    <dependency><groupId>com.google.code.gson</groupId><artifactId>gson</artifactId><version>2.15.0</version></dependency>
  </dependencies>

  <build>
    <plugins>
      <plugin><artifactId>maven-dependency-plugin</artifactId><version>3.11.0</version></plugin>
    </plugins>
  </build>

  <profiles>
    <profile>
      <id>rocketmq-4</id>
      <dependencies>
        <dependency><groupId>org.apache.rocketmq</groupId><artifactId>rocketmq-namesrv</artifactId><version>${release}</version></dependency>
        <dependency><groupId>org.apache.rocketmq</groupId><artifactId>rocketmq-broker</artifactId><version>${release}</version></dependency>
        <dependency><groupId>org.apache.rocketmq</groupId><artifactId>rocketmq-tools</artifactId><version>${release}</version></dependency>
        <dependency><groupId>org.apache.rocketmq</groupId><artifactId>rocketmq-acl</artifactId><version>${release}</version></dependency>
      </dependencies>
    </profile>
    <profile>
      <id>rocketmq-5</id>
      <dependencies>
        <dependency><groupId>org.apache.rocketmq</groupId><artifactId>rocketmq-namesrv</artifactId><version>${release}</version></dependency>
        <dependency><groupId>org.apache.rocketmq</groupId><artifactId>rocketmq-broker</artifactId><version>${release}</version></dependency>
        <dependency><groupId>org.apache.rocketmq</groupId><artifactId>rocketmq-tools</artifactId><version>${release}</version></dependency>
        <dependency><groupId>org.apache.rocketmq</groupId><artifactId>rocketmq-proxy</artifactId><version>${release}</version></dependency>
      </dependencies>
    </profile>
    <profile>
      <id>grpc</id>
      <dependencies>
        <dependency><groupId>org.apache.rocketmq</groupId><artifactId>rocketmq-client-java</artifactId><version>${release}</version></dependency>
      </dependencies>
    </profile>
  </profiles>
</project>
