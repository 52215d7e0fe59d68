<?xml version="1.0" encoding="utf-8"?>
<testsuites name="opdock conform">
  <testsuite name="example" timestamp="2026-12-25T20:57:48+00:00" tests="12" failures="1" errors="0" skipped="1" time="4.7">
    <properties>
      <property name="format" value="opdock-report" />
      <property name="version" value="1" />
      <property name="profile" value="quick" />
      <property name="seed" value="7" />
      <property name="opdock" value="0.1.0" />
      <property name="numpy" value="2.4.6" />
      <property name="hypothesis" value="6.177.3" />
      <property name="interface" value="1.0" />
      <property name="python" value="3.11.7" />
      <property name="platform" value="Linux-7.3.0-fc-v793-x86_64-with-glibc2.36" />
      <property name="driver" value="NumPy 2.4.6" />
    </properties>
    <testcase classname="example.ops" name="unary neg" time="0.802">
      <failure message="out[0] is 6, not -6: off by 12, where it must be exact">out[0] is 6, not -6: off by 12, where it must be exact
wrong: 1 of 1 values, within out[0]
The shrunk case: unary(x, kind='neg')
x: f32[1]
  [6.]
out: f32[1]
To replay it: opdock replay opdock-cases/example-ops-unary-neg-facc3007.json
To search again: opdock conform example --layer ops --op unary --profile quick --seed 7</failure>
    </testcase>
    <testcase classname="example.ops" name="unary abs" time="0.563">
      <skipped message="waived: Driver 1.2 drops the sign.">out[0] is -6, not 6: off by 12, where it must be exact
wrong: 1 of 1 values, within out[0]
The shrunk case: unary(x, kind='abs')
x: f32[1]
  [6.]
out: f32[1]
To replay it: opdock replay opdock-cases/example-ops-unary-abs-f761619a.json
To search again: opdock conform example --layer ops --op unary --profile quick --seed 7</skipped>
    </testcase>
    <testcase classname="example.ops" name="unary relu" time="0.123" />
    <testcase classname="example.ops" name="unary sqrt" time="0.14" />
    <testcase classname="example.ops" name="unary rsqrt" time="0.116" />
    <testcase classname="example.ops" name="unary exp" time="0.216" />
    <testcase classname="example.ops" name="unary log" time="0.176" />
    <testcase classname="example.ops" name="unary tanh" time="0.113" />
    <testcase classname="example.ops" name="unary sigmoid" time="0.139" />
    <testcase classname="example.ops" name="unary silu" time="0.144" />
    <testcase classname="example.ops" name="unary gelu" time="0.256" />
    <testcase classname="example.ops" name="unary softplus" time="0.1" />
  </testsuite>
</testsuites>
