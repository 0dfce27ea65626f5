@echo off
rem The demo and the Python tests, for Windows. It needs Python 3.10 or later on the PATH and
rem Visual Studio 2022's C++ build tools, and installs the rest into .env\.
setlocal
cd /d "%~dp0"

set run=
if "%~1"=="demo" set run=examples\train_digits.py
if "%~1"=="test" set run=-m pytest --numprocesses 2
if not defined run (
  echo usage: dev demo   train a small model with torch's loader and with ringloader
  echo        dev test   build, then run pytest
  exit /b 2
)

if not exist .env\Scripts\python.exe python -m venv .env
if errorlevel 1 exit /b 1
.env\Scripts\python.exe -m pip install --quiet --config-settings=build-dir=build/pip ".[test]"
if errorlevel 1 exit /b 1
.env\Scripts\python.exe %run% %2 %3 %4 %5 %6 %7 %8 %9
