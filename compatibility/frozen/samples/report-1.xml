<?xml version="1.0" encoding="utf-8"?>
<testsuites name="opdock conform">
  <testsuite name="example" timestamp="2026-12-25T21:11:07+00:00" tests="12" failures="1" errors="0" skipped="1" time="7.0">
    <properties>
      <property name="format" value="opdock-report" />
      <property name="version" value="1" />
      <property name="profile" value="quick" />
      <property name="seed" value="7" />
      <property name="opdock" value="1.0.0" />
      <property name="numpy" value="2.5.5" />
      <property name="hypothesis" value="6.177.3" />
      <property name="interface" value="1.0" />
      <property name="python" value="3.13.0" />
      <property name="platform" value="Linux-7.3.0-fc-v793-x86_64-with-glibc2.36" />
      <property name="driver" value="NumPy 2.5.5" />
    </properties>
    <testcase classname="example.ops" name="unary neg" time="1.063">
      <failure message="out[0] is 6, not -6: off by 12, where it must be exact">out[0] is 6, not -6: off by 12, where it must be exact
wrong: 1 of 1 values, within out[0]
The shrunk case: unary(x, kind='neg')
x: f32[1]
  [6.]
out: f32[1]
To replay it: opdock replay opdock-cases/example-ops-unary-neg-facc3007.json
To search again: opdock conform example --layer ops --op unary --profile quick --seed 7</failure>
    </testcase>
    <testcase classname="example.ops" name="unary abs" time="0.564">
      <skipped message="waived: Driver 1.2 drops the sign.">out[0] is -6, not 6: off by 12, where it must be exact
wrong: 1 of 1 values, within out[0]
The shrunk case: unary(x, kind='abs')
x: f32[1]
  [6.]
out: f32[1]
To replay it: opdock replay opdock-cases/example-ops-unary-abs-f761619a.json
To search again: opdock conform example --layer ops --op unary --profile quick --seed 7</skipped>
    </testcase>
    <testcase classname="example.ops" name="unary relu" time="0.239" />
    <testcase classname="example.ops" name="unary sqrt" time="0.28" />
    <testcase classname="example.ops" name="unary rsqrt" time="0.232" />
    <testcase classname="example.ops" name="unary exp" time="0.328" />
    <testcase classname="example.ops" name="unary log" time="0.214" />
    <testcase classname="example.ops" name="unary tanh" time="0.223" />
    <testcase classname="example.ops" name="unary sigmoid" time="0.212" />
    <testcase classname="example.ops" name="unary silu" time="0.245" />
    <testcase classname="example.ops" name="unary gelu" time="0.272" />
    <testcase classname="example.ops" name="unary softplus" time="0.259" />
  </testsuite>
</testsuites>
